"""What a dry run finds out about a server, in any engine. `check` and `build` report it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from vllm_mpk import _C
from vllm_mpk.compiler.program import Program
from vllm_mpk.errors import describe_bytes
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.kernel_build import Builder, KernelBuild, build_nothing
from vllm_mpk.runtime.tunings import load_tuning
from vllm_mpk.targets import target_of
from vllm_mpk.targets.gpus import Gpu

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Memory:
    """The bytes of one worker. Activations and CUDA graphs are left out, since only a start can
    measure them. So what does not fit here cannot start, and what barely fits may not."""

    usable_bytes: int
    weight_bytes: int
    token_bytes: int  # A token takes this much KV in all layers, while it is inside their windows.

    remedy_for_weights: ClassVar[str] = "use smaller weights"

    @property
    def copied_bytes(self) -> int:
        return 0

    @property
    def left_bytes(self) -> int:
        return self.usable_bytes - self.weight_bytes - self.copied_bytes

    @property
    def cache_bytes(self) -> int:
        return max(0, self.left_bytes)

    def causes(self) -> Iterator[str]:
        if self.weight_bytes > self.usable_bytes:
            yield (
                f"the weights take {describe_bytes(self.weight_bytes)} of a GPU that offers "
                f"{describe_bytes(self.usable_bytes)} ({self.remedy_for_weights})"
            )


class Packing(NamedTuple):
    is_on: bool
    copied_bytes: int
    saved_bytes: int  # A step reads this much less, if every matrix packs well.


@dataclass
class DryRun:
    gpu: Gpu
    engine: str
    release: str
    model: str | None = None
    causes: list[str] = field(default_factory=list)  # With any, the later fields are empty.
    programs: list[Program] = field(default_factory=list)
    weight_bytes: int = 0  # One row reads these and any state, on one rank of each pipeline stage.
    position_bytes: int = 0
    max_tokens: int = _C.MAX_ROWS  # A decode step with more runs on stock.
    # These are of the worker that has the most. Packing's figures are there even while it is off.
    copied_bytes: int = 0
    packing: Packing | None = None
    fallbacks: dict[str, str] = field(default_factory=dict)  # These steps would run on stock.
    without_bursts: list[str] = field(default_factory=list)  # The engine samples these.
    speculation: dict[str, Any] | None = None  # It has the keys that the status has.
    lora: dict[str, Any] | None = None  # It has the first keys that the status has.
    memory: Memory | None = None  # It is that of the worker with the least to spare.
    cautions: list[str] = field(default_factory=list)
    saved_by_fp8: int | None = None
    drafter_to_try: str | None = None


def programs_for(
    graph: Graph, gpu: Gpu, spare_sms: int = 0, builder: Builder = build_nothing
) -> list[Program]:
    """Returns the programs that a server would end up with."""
    build = KernelBuild(
        graph, gpu.sms - spare_sms, load_tuning(graph, gpu), target_of(gpu), builder
    )
    build.wait()
    if build.wide_failure:
        logger.warning("A wide kernel cannot be built: %s.", build.wide_failure)
    return build.programs


def kv_cache_bytes(graph: Graph, context: int) -> int:
    """Layers that share a cache count once."""
    layers = {x.layer: x for x in graph.attentions}.values()
    return sum(x.kv_elements(context) * graph.kv_dtype(x.layer).itemsize for x in layers)
