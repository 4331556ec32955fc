"""What a model does across ranks and pipeline stages, as opaque operators and their rules."""

from typing import Any, NoReturn

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.frontend.builder import Builder, activation, columns
from vllm_mpk.frontend.expressions import TOKENS, Elements, describe
from vllm_mpk.ir import graph


def _traced_only() -> NoReturn:
    raise RuntimeError("this operator exists only in traces")


@torch.library.custom_op("vllm_mpk::all_reduce", mutates_args=())
def all_reduce(x: torch.Tensor) -> torch.Tensor:
    _traced_only()


@torch.library.custom_op("vllm_mpk::all_gather", mutates_args=())
def all_gather(x: torch.Tensor, dim: int, ranks: int) -> torch.Tensor:
    _traced_only()


@torch.library.custom_op("vllm_mpk::embed_shard", mutates_args=())
def embed_shard(table: torch.Tensor, ids: torch.Tensor, first: int) -> torch.Tensor:
    """The table holds the tokens from `first` on. Others give zeros."""
    _traced_only()


@torch.library.custom_op("vllm_mpk::receive", mutates_args=())
def receive(positions: torch.Tensor, name: str, width: int, dtype: torch.dtype) -> torch.Tensor:
    _traced_only()


all_reduce.register_fake(torch.empty_like)
all_gather.register_fake(lambda x, dim, ranks: torch.cat([x] * ranks, dim))
embed_shard.register_fake(lambda table, ids, first: table.new_empty(*ids.shape, table.shape[1]))
receive.register_fake(lambda x, name, width, dtype: x.new_empty(len(x), width, dtype=dtype))


def _all_reduce(builder: Builder, x: Any) -> Elements:
    source = activation(x)
    return Elements.at(builder.collective(source.columns, summed=True), source.index)


def _all_gather(builder: Builder, x: Any, dim: int, ranks: int) -> Elements:
    own, (*leading, width) = columns(x), x.index.shape
    if dim not in (-1, len(leading)) or (width, ranks) != (own.size, builder.rank.count):
        raise UnsupportedError(f"unknown operator: this all-gather of {describe(x)}")
    return Elements.of(builder.collective(own, summed=False), (*leading, ranks * width))


def _receive(builder: Builder, positions: Any, name: str, width: int, dtype: Any) -> Elements:
    return Elements.of(builder.add(graph.Received(width, name)), (TOKENS, width))


RULES: dict[str, Any] = {
    "vllm_mpk.all_reduce": _all_reduce,
    "vllm_mpk.all_gather": _all_gather,
    "vllm_mpk.embed_shard": Builder.embed,
    "vllm_mpk.receive": _receive,
}
