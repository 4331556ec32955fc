"""How an engine binds a layer's recurrent state. ops/state.py says what the slots mean."""

from typing import NamedTuple

import torch

from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph, StateShape


class LayerState(NamedTuple):
    """Views of the engine's own tensors. It refills the last two before each step.

    A request touches no state if it is padding, has stopped, or has block 0.
    """

    conv: torch.Tensor  # [blocks, channels, positions], with any strides
    recurrent: torch.Tensor | None  # [blocks, heads, value size, key size]
    indices: torch.Tensor  # int32, [requests, slots], the blocks that hold each request's state
    # int32, by request: its last step kept this many rows. Only several rows a request need it.
    accepted: torch.Tensor | None = None

    @property
    def max_requests(self) -> int:
        return min(len(x) for x in (self.indices, self.accepted) if x is not None)


def require_fitting(shape: StateShape, state: LayerState | None, graph: Graph) -> LayerState:
    """The kernel trusts these sizes, so a wrong one would corrupt a neighbouring block."""
    name, slots = f"the state of {shape.layer}", graph.max_queries
    if state is None:
        raise UnsupportedError(f"{name} is not bound")

    def require(part: str, dtype: torch.dtype, *sizes: int, may_be_longer: bool = False) -> None:
        x = getattr(state, part)
        found = None if x is None else list(x.shape[1:])
        if found and may_be_longer:
            found[-1] = min(found[-1], sizes[-1])
        if found != list(sizes) or (x.dtype, x.device) != (dtype, graph.device):
            has = "nothing" if x is None else f"{x.dtype} {list(x.shape[1:])} on {x.device}"
            raise UnsupportedError(
                f"{name} has {has} for each entry of `{part}`, "
                f"not {dtype} {list(sizes)} on {graph.device}"
            )

    require("conv", shape.conv_dtype, shape.channels, shape.positions(slots), may_be_longer=True)
    require("indices", torch.int32, slots, may_be_longer=True)
    if slots > 1:
        require("accepted", torch.int32)
    if shape.heads:
        require("recurrent", shape.recurrent_dtype, shape.heads, shape.value_size, shape.key_size)
        if state.recurrent is not None and not state.recurrent[0].is_contiguous():
            raise UnsupportedError(f"{name} is not contiguous within a block")
    return state
