"""The compiler's free choices. They change a step's time, and at most how its values round."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from vllm_mpk import _C
from vllm_mpk.ir.formats import PLAIN
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ir.packed import PACKED
from vllm_mpk.ops.all_reduce import Collective
from vllm_mpk.ops.linear import Project
from vllm_mpk.ops.splits import SLICE_POSITIONS
from vllm_mpk.targets import SM86, SM90
from vllm_mpk.targets.gpus import Gpu

DEEPEST_RING = SM90.max_ring_stages()

# Both were measured on an H100. A dependency's time includes the least time of the task it starts.
STREAM_BYTES_PER_SECOND = 3.23e12
DEPENDENCY_SECONDS = 3.6e-6
DEPENDENCIES_A_LAYER = 5
# Prefetching into L2 helps on an H100, but costs Qwen3-8B 9% on an H200. This peak rate is between.
NO_PREFETCH_BYTES_PER_SECOND = 4.5e12


def _one_of(default: int, *others: int) -> Any:
    """Stored tunings hold these values, so removing one needs a migration."""
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class Tuning:
    """A search tries the fields in this order, so the likeliest gains come first.

    The defaults suit a step that memory bounds. `untuned` adapts them to a model.
    """

    poll_pause_ns: int = _one_of(0, 100, 50, 200)  # A worker sleeps this long after a failed poll.
    lookahead_stages: int = _one_of(4, 0, 8)  # These go into L2 while the ring is full.
    # A split of attention has at least this many positions. Each warp takes a slice, so fewer
    # save no time.
    min_span: int = _one_of(_C.WORKER_WARPS * SLICE_POSITIONS, 128, 512)
    tile_rows: int = _one_of(8, 16, 32)  # A projection's tiles have a multiple of these rows.
    # Splitting costs a dependency. That pays once a head's past no longer fits the ring.
    split_from: int = _one_of((DEEPEST_RING + 1) * SLICE_POSITIONS, 256, 640)
    max_splits: int = _one_of(32, 8)
    ring_stages: int = _one_of(DEEPEST_RING, 9)  # There are fewer if a format's stages do not fit.
    fused_norms: bool = _one_of(True, False)
    polled: bool = _one_of(True, False)  # Without this, every dependency is counted.
    expert_prefetch: bool = _one_of(True, False)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if type(value) is not type(choices[0]) or value not in choices:
                raise ValueError(f"{name} is {value!r}, not one of {sorted(choices)}")

    def changes_from(self, other: "Tuning") -> dict[str, int]:
        return {name: x for name, x in asdict(self).items() if x != getattr(other, name)}

    @property
    def rounding(self) -> tuple[int, ...]:
        """Kernels that agree in this give the same bits."""
        return self.min_span, self.split_from, self.max_splits, self.fused_norms


CHOICES: dict[str, tuple[Any, ...]] = {f.name: f.metadata["choices"] for f in fields(Tuning)}


def untuned(graph: Graph, gpu: Gpu | None = None) -> Tuning:
    """Returns the defaults for this GPU, or else for the device that holds the weights.

    A layer lasts as long as its stream of weights or its chain of dependencies, which overlap.
    Where the chain is the longer, the ring is never short of weights, so a prefetch only delays
    the polls, and the SMs are free to finish attention sooner in shorter spans. The same holds
    in a mixture of experts, where no stream can run ahead of the router.
    """
    projections = [node for node in graph.nodes if isinstance(node, Project)]
    head_bytes = projections[-1].dense_bytes(graph.dtype) if graph.logits.size else 0
    stream = (graph.weight_bytes - head_bytes) / STREAM_BYTES_PER_SECOND
    collectives = sum(isinstance(node, Collective) for node in graph.nodes)
    layers = len(graph.attentions) + len(graph.states)
    chain = (layers * DEPENDENCIES_A_LAYER + collectives) * DEPENDENCY_SECONDS
    formats = {node.weight.format for node in projections}
    has_narrow_weights = bool(formats - {PLAIN})
    # A stage of narrow weights holds at least 16 rows, and takes the workers as long with fewer.
    tuning = Tuning(tile_rows=16 if has_narrow_weights else 8)
    gpu = gpu or Gpu.at(graph.device)
    has_fast_memory = gpu and gpu.peak_bytes_per_second > NO_PREFETCH_BYTES_PER_SECOND
    if has_fast_memory and any(x.down_format not in (PLAIN, PACKED) for x in graph.mixtures):
        tuning = replace(tuning, expert_prefetch=False)  # The workers bound such experts there.
    if chain > stream or graph.mixtures:
        return replace(tuning, lookahead_stages=0, min_span=128)
    if graph.kv_scales:  # A span of FP8 KV then has as many bytes as one of 16 bits.
        tuning = replace(tuning, min_span=2 * tuning.min_span)
    # sm_86's cards have so little L2 that prefetched weights would fill most of it.
    has_small_l2 = gpu and gpu.capability == SM86.capability
    if has_fast_memory or has_small_l2:
        return replace(tuning, lookahead_stages=0)
    # Other targets have shorter rings. There only narrow weights gain, most from a long lookahead.
    if gpu and gpu.capability != SM90.capability:
        return replace(tuning, lookahead_stages=8 if has_narrow_weights else 0)
    # Packed stages are shorter, so the ring is full sooner.
    return replace(tuning, lookahead_stages=8) if PACKED in formats else tuning
