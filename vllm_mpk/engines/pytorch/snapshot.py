"""A model's decode step as it was at one moment, and whether the model still computes it."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from vllm_mpk.engines.pytorch.models import Model
from vllm_mpk.engines.pytorch.packing import PackedCopies
from vllm_mpk.engines.pytorch.watch import Watch
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph, Node, Weight
from vllm_mpk.ir.values import TOKENS
from vllm_mpk.ops.embedding import Embed
from vllm_mpk.ops.rotary import Angles

_ALIGNMENT = 16  # The kernel copies rows in pieces of this many bytes.


class Snapshot:
    def __init__(self, model: Model) -> None:
        if len(devices := {str(x.device) for x in model.module.parameters()}) != 1:
            raise UnsupportedError(f"the weights must be on one device, not {sorted(devices)}")
        self._model = model
        self.watch = Watch(model.module)  # It comes first, so it sees a change during the trace.
        traced = _trace(model)
        self.signature = _Signature(traced)
        self._sources = traced.weights
        self._copies = _readable_copies(traced, list(self.signature.weights))
        self.graph = replace(traced, weights=traced.weights | self._copies)
        self.program = self.signature.program
        self.packed: PackedCopies | None = None

        self.vocabulary = min(x.table.size for x in traced.nodes if isinstance(x, Embed))
        self._rope_tables = [x.table for x in traced.nodes if isinstance(x, Angles) and x.table]

    def pack(self, earlier: "Snapshot | None" = None) -> None:
        """The earlier snapshot's copies serve again if the weights are where they were."""
        is_same = earlier and earlier.signature.weights == self.signature.weights
        reused = earlier.packed if earlier and is_same and not self._copies else None
        self.packed = reused or PackedCopies()
        self.graph = self.packed.pack(self.graph)
        self.program = _Signature(self.graph).program

    def refresh_copies(self) -> None:
        """A weight may have been changed in place, which leaves no sign."""
        for name, copy in self._copies.items():
            copy.copy_(self._sources[name])
        if self.packed:
            self.packed.refresh()

    def reach(self, wanted: int) -> int:
        """Returns how many of the wanted positions the model's RoPE tables have."""
        return min([wanted, *(table.size for table in self._rope_tables)])

    def require_positions(self, count: int) -> None:
        for table in self._rope_tables:
            if count > table.size:
                raise UnsupportedError(
                    f"this needs {count} positions, and {table.name} has {table.size}"
                )

    def require_current(self) -> None:
        """A callback must not change the model, since it runs behind the tokens of a burst."""
        if changes := self.watch.changes():
            now = Snapshot(self._model)
            if not self.signature.is_same_step(now.signature):
                raise UnsupportedError(f"{changes[0].path} was changed in the middle of generate")
            self.watch = now.watch


def _trace(model: Model) -> Graph:
    """The kernel repeats one step, so the model must compute the same in each forward pass."""
    copy = model.copy_to_trace()
    watch = Watch(copy)
    graph = model.trace(copy, rows=1)
    changes = watch.changes()
    for change in changes:
        if type(change.old) is type(change.new) is int:
            raise UnsupportedError(
                f"each forward pass counts in {change.path}, and decode steps run no Python"
            )
    if changes or (model.has_decode_steps and watch.has_users_code):
        decode_step = model.trace(copy, rows=TOKENS)
        if not _Signature(graph).is_same_step(_Signature(decode_step)):
            cause = f"it changes {changes[0].path}" if changes else "it looks at its input's shape"
            raise UnsupportedError(f"the model's forward passes differ from each other: {cause}")
    return graph


class _Signature:
    """Graphs with equal `program`s compile alike. `weights` says where those that it reads are."""

    def __init__(self, graph: Graph) -> None:
        self._tensors = graph.weights  # This also keeps their addresses from being reused.
        self._numbers = {node: number for number, node in enumerate(graph.nodes)}
        self.weights: dict[str, tuple[int, tuple[int, ...]]] = {}
        nodes = [self._of_fields(node) for node in graph.nodes]
        self.program = nodes, self._of(graph.results), graph.dtype, graph.device

    def is_same_step(self, other: "_Signature") -> bool:
        return (self.program, self.weights) == (other.program, other.weights)

    def _of(self, value: Any) -> Any:
        match value:
            case Node():
                return Node, self._numbers[value]
            case Weight(name):
                tensor = self._tensors[name]
                self.weights[name] = tensor.data_ptr(), tensor.stride()
                return value, tensor.shape, tensor.dtype
            case tuple():
                return tuple(map(self._of, value))
        return self._of_fields(value) if is_dataclass(value) else value

    def _of_fields(self, value: Any) -> tuple[Any, ...]:
        return type(value), *(self._of(getattr(value, field.name)) for field in fields(value))


@torch.inference_mode(False)  # Calls in any mode refresh the copies.
def _readable_copies(graph: Graph, names: list[str]) -> dict[str, torch.Tensor]:
    """Copies the weights that the kernel cannot read in place, such as a transposed view."""
    # `model.to(dtype)` casts RoPE's frequencies too, and the model widens them again.
    widened = {x.frequencies.name for x in graph.nodes if isinstance(x, Angles) and x.frequencies}
    copies = {}
    for name in names:
        weight = graph.weights[name]
        dtype = torch.float32 if name in widened else weight.dtype
        if (weight.dtype, weight.device) != (dtype, graph.device) or not _has_plain_rows(weight):
            copies[name] = torch.empty(weight.shape, dtype=dtype, device=graph.device).copy_(weight)
    return copies


def _has_plain_rows(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    offsets = tensor.data_ptr(), *(stride * tensor.itemsize for stride in outer)
    return inner == 1 and not any(offset % _ALIGNMENT for offset in offsets)
