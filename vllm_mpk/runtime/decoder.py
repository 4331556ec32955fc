"""A model's decode step, compiled and ready to run. This is what engines use."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from vllm_mpk import _C
from vllm_mpk.compiler.passes.splitting import spans_of
from vllm_mpk.compiler.program import check_together
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.errors import KernelTimeoutError, UnsupportedError
from vllm_mpk.ir.graph import AttentionShape, Graph
from vllm_mpk.ops.body import EngineTensor
from vllm_mpk.ops.sampling import AdjustmentTables, Sampling
from vllm_mpk.runtime.build import build_all, count_kernels
from vllm_mpk.runtime.cuda import CudaExecutor
from vllm_mpk.runtime.executor import (
    INPUT_DTYPES,
    Burst,
    Executor,
    Outputs,
    Rounds,
    RoundSettings,
    StepInputs,
)
from vllm_mpk.runtime.kernel_build import KernelBuild, build_nothing
from vllm_mpk.runtime.peers import Peers
from vllm_mpk.runtime.reference import ReferenceExecutor
from vllm_mpk.runtime.state import LayerState, require_fitting
from vllm_mpk.runtime.tunings import load_tuning
from vllm_mpk.targets import target_of
from vllm_mpk.targets.gpus import Gpu

REFERENCE_SMS = 8  # These are enough for a real task graph, and few enough for Python to run.
DTYPES = {
    "cuda": (torch.bfloat16, torch.float16),
    "cpu": (torch.bfloat16, torch.float16, torch.float32),
}

logger = logging.getLogger(__name__)


class LayerCache(NamedTuple):
    """Keys and values are [blocks, KV heads, block size, head size], with the same strides."""

    keys: torch.Tensor
    values: torch.Tensor
    block_table: torch.Tensor | None = None  # It is None if the layer uses the step's table.

    def blocks_in(self, step: StepInputs) -> torch.Tensor:
        return step.block_table if self.block_table is None else self.block_table


def require_dtype(dtype: torch.dtype, device_type: str) -> None:
    if device_type not in DTYPES:
        raise UnsupportedError(f"the device is {device_type}, not an NVIDIA GPU")
    if dtype not in DTYPES[device_type]:
        supported = " or ".join(map(str, DTYPES[device_type]))
        raise UnsupportedError(f"the model's dtype is {dtype}, not {supported}")


class Decoder:
    """Runs on the device that holds the weights: the megakernel, or the reference executor."""

    def __init__(
        self,
        graph: Graph,
        sms: int | None = None,
        tuning: Tuning | None = None,
        spare_sms: int = 0,
        workspace: torch.Tensor | None = None,
        for_server: bool = False,
    ) -> None:
        """Without a tuning, it takes the one stored for these shapes and this device.

        Without `sms`, it takes all of the device's but `spare_sms`. Its wide programs use another
        decoder's `workspace`, if that is large enough. One `for_server` keeps its programs
        for a restart, and its kernels build in the background until `load_kernels`.
        """
        device = graph.device
        require_dtype(graph.dtype, device.type)
        self.graph, self.tuning = graph, tuning or load_tuning(graph)
        target = target_of(gpu := Gpu.at(device))
        sms = sms or (gpu.sms if gpu else REFERENCE_SMS) - spare_sms
        self.backend = "cuda" if gpu else "reference"
        builder = build_all if gpu else build_nothing
        self._build = KernelBuild(graph, sms, self.tuning, target, builder, for_server)
        self.wide_workspace = workspace
        self.executors = self._new_executors()
        self._max_rows = self._max_requests = 0
        self.tables: AdjustmentTables | None = None  # Only with these may a burst have adjustments.
        self._is_connected = graph.rank.count == 1
        self.token_seconds: float | None = None  # It was measured on a recent burst.
        if not for_server and (failure := self.load_kernels()):
            logger.warning("The model takes no wide steps: %s.", failure)

    def load_kernels(self) -> str | None:
        """Returns why a wide kernel could not be built, if others have taken its place."""
        programs = self._build.programs
        cubins = self._build.wait()
        if self._build.programs is not programs:
            self.executors, self.wide_workspace = [], None  # The new ones can have their memory.
            self.executors = self._new_executors()
        for executor, own in zip(self.executors, cubins, strict=False):
            assert isinstance(executor, CudaExecutor)
            executor.load(own)
        self.kernels = count_kernels(cubins)
        code = b"".join(cubin.code for by_rows in cubins for cubin in by_rows.values())
        self.digest = hashlib.sha256(code).hexdigest()[:16]  # It names this build of the kernels.
        are_built = all(kind._replace(adjusts=True) in own for own in cubins for kind in own)
        self._can_adjust = self.graph.adjusts_logits and are_built
        return self._build.wide_failure

    def _new_executors(self) -> list[Executor]:
        """The wide programs share one workspace. The others make their own."""
        programs, device = self._build.programs, self.graph.device
        size = max((x.count("workspace_bytes") for x in programs if x.is_wide), default=0)
        if self.wide_workspace is None or len(self.wide_workspace) < size:
            self.wide_workspace = torch.empty(size, dtype=torch.uint8, device=device)
        pairs = [(x, self.wide_workspace if x.is_wide else None) for x in programs]
        if self.backend == "cuda":
            return [CudaExecutor(x, {}, device, memory) for x, memory in pairs]
        return [ReferenceExecutor(x, workspace=memory) for x, memory in pairs]

    @property
    def can_drop_wide(self) -> bool:
        """The programs for few rows must hold a request of their own."""
        first, last = self.executors[0].program, self.executors[-1].program
        return last.is_wide and not first.is_wide and first.max_rows >= self.graph.max_queries

    def drop_wide(self) -> None:
        self.executors = [x for x in self.executors if not x.program.is_wide]
        self._max_rows, self.wide_workspace = min(self._max_rows, self.max_rows), None

    def connect(self, peers: Peers) -> None:
        """With several ranks, all call this once, before `bind`. They then take the same steps.

        If any rank cannot write to another, all decline, before any kernel has waited.
        """
        own = [(x.program, x.shared and x.shared.handle) for x in self.executors]
        everyones = peers.gather(own)
        with peers.declining_together():
            for executor, *ranks in zip(self.executors, *everyones, strict=True):
                programs, handles = zip(*ranks, strict=True)
                try:
                    check_together(programs)
                except ValueError as flaw:
                    cause = f"the ranks' programs do not fit together: {flaw}"
                    raise UnsupportedError(cause) from None
                executor.connect(peers, handles)
        with peers.declining_together():
            for executor in self.executors:
                executor.require_probes()
        self._is_connected = True

    def bind(
        self,
        caches: Mapping[str, LayerCache],
        inputs: StepInputs,
        received: Mapping[str, torch.Tensor] | None = None,
        states: Mapping[str, LayerState] | None = None,
        tables: AdjustmentTables | None = None,
    ) -> None:
        """Binds each layer's KV cache or recurrent state, and the inputs. Nothing is copied.

        The previous pipeline stage's results arrive in `received`. Adjustments need `tables`.
        """
        if not self._is_connected:
            raise RuntimeError("a rank must connect to its peers first")
        self._check_inputs(inputs)
        externals = dict(self.graph.weights)
        externals.update(
            {EngineTensor.received(name).name: x for name, x in (received or {}).items()}
        )
        if not caches:
            raise UnsupportedError("the model has no layer with a KV cache")
        block_size = next(iter(caches.values())).keys.shape[2]
        needed = set(self.executors[0].program.externals)
        for attention in self.graph.attentions:
            cache = caches[attention.layer]
            size, table = block_size, cache.blocks_in(inputs)
            if self.graph.has_own_block_sizes:  # The kernel finds the size among these strides.
                size = cache.keys.shape[2]
                table = table.as_strided((*table.shape, 1), (*table.stride(), size))
                if cache.block_table is None and size != block_size:
                    raise ValueError(f"{attention.layer} has blocks of {size}, but no block table")
            self._check_cache(attention, cache, size)
            for part, tensor in cache._replace(block_table=table)._asdict().items():
                externals[EngineTensor(attention.layer, part).name] = tensor
            has_own = EngineTensor(attention.layer, "block_table").name in needed
            if not (has_own or table.is_set_to(inputs.block_table)):
                raise UnsupportedError(
                    "the KV cache keeps layers with one window in several groups"
                )
        requests = [len(inputs.lengths), len(inputs.block_table)]
        for shape in self.graph.states:
            state = require_fitting(shape, (states or {}).get(shape.layer), self.graph)
            requests.append(state.max_requests)
            parts = ((part, x) for part, x in state._asdict().items() if x is not None)
            externals.update({EngineTensor(shape.layer, part).name: x for part, x in parts})
        self.tables = tables if self._can_adjust else None
        if self.graph.adjusts_logits:
            vocabulary, device = self.graph.logits.size, self.graph.device
            tables = tables or AdjustmentTables.empty(1, vocabulary, 1, device)
            tables.require_fitting(vocabulary, device)
            externals |= {EngineTensor("sampler", x).name: y for x, y in tables._asdict().items()}
        for executor in self.executors:
            executor.bind(externals, inputs, block_size)
        self._max_rows = min(
            self.max_rows,
            *map(len, (inputs.token_ids, inputs.positions, inputs.slots)),
        )
        self._max_requests = min(requests)

    def use_adapters(self, slots: Sequence[int | None]) -> None:
        """Gives each row of later steps the slot of its LoRA adapter, or None."""
        count = self.graph.adapter_slots
        if len(slots) > _C.MAX_ADAPTED_ROWS or not set(slots) <= {None, *range(count)}:
            raise ValueError(f"{list(slots)} are not a step's rows among {count} adapter slots")
        for executor in self.executors:
            executor.use_adapters(slots)

    def unbind(self) -> None:
        """Lets the caches be freed. Steps are refused until the next `bind`."""
        self._max_rows, self.tables = 0, None
        for executor in self.executors:
            executor.unbind()

    def step(self, rows: int, longest: int, requests: int | None = None) -> Outputs:
        """Runs the inputs' first `rows` rows, without synchronising.

        `longest` bounds their lengths. It picks the faster program; too low a bound is only slow.
        There are as many `requests` as rows by default. Rows past the last one's end are idle.
        """
        if self.graph.drafts:
            raise ValueError("a round cannot end at the logits")
        return self.executor(rows, longest, requests).step(rows, requests)

    def burst(
        self, samplings: Sequence[Sampling], longest: int, keeps_logits: bool = False
    ) -> Burst:
        """Decodes as `step` does, but samples, and goes on from each token until the row stops.

        `longest` bounds the lengths in the first iteration. Only the kernels for adjustments
        can keep each iteration's logits.
        """
        if self.graph.max_queries > 1:
            raise ValueError("a burst would leave the drafter out")
        if keeps_logits and not self.tables:
            raise ValueError("logits are kept only where adjustments are possible")
        budgets = [sampling.budget for sampling in samplings]
        if not 1 <= min(budgets) <= max(budgets) <= _C.MAX_BURST:
            raise ValueError(f"the budgets {budgets} are not all within 1 to {_C.MAX_BURST}")
        self._check_adjustments(samplings)
        executor = self.executor(len(samplings), longest + max(budgets) - 1)
        burst = executor.burst(
            [x.normalized(self.graph.logits.size) for x in samplings], keeps_logits
        )
        self.token_seconds = executor.token_seconds or self.token_seconds
        return burst

    def speculate(
        self,
        samplings: Sequence[Sampling],
        rounds: int,
        longest: int,
        acceptance: Sequence[float] = (),
        history_rows: Sequence[int] = (),
    ) -> Rounds:
        """Verifies, accepts and drafts, `rounds` times. `RoundSettings` describes the arguments.

        The block tables, the model's context and any history must hold all that the rounds could
        make, and the positions at which the drafter then looks ahead.
        """
        drafts, requests = self.graph.drafts, len(samplings)
        if not drafts or not 1 <= rounds <= _C.MAX_BURST or len(acceptance) not in (0, drafts):
            raise ValueError(f"{rounds} rounds at rates {acceptance} do not suit {drafts} drafts")
        self._check_adjustments(samplings)
        executor = self.executor(
            requests * (drafts + 1), longest + (rounds - 1) * (drafts + 1), requests
        )
        normalized = [x.normalized(self.graph.logits.size) for x in samplings]
        results = executor.speculate(RoundSettings(normalized, rounds, acceptance, history_rows))
        self.token_seconds = executor.token_seconds or self.token_seconds
        return results

    def executor(self, rows: int, longest: int, requests: int | None = None) -> Executor:
        if not 1 <= rows <= self._max_rows:
            raise ValueError(f"{rows} rows are outside the bound inputs' 1 to {self._max_rows}")
        if (requests := requests or rows) > self._max_requests:
            raise ValueError(f"{requests} requests are over the bound inputs' {self._max_requests}")
        first = self.executors[0].program
        is_wide = first.is_wide or rows > first.max_rows
        forms = [x for x in self.executors if x.program.is_wide == is_wide]
        return forms[-1 if longest > spans_of(self.tuning, is_wide).split_from else 0]

    @property
    def max_rows(self) -> int:
        return self.executors[-1].program.max_rows

    @property
    def row_limits(self) -> tuple[int, ...]:
        """Steps of these sizes between them run all of its kernels."""
        return tuple(sorted({limit for x in self.executors for limit in x.row_limits}))

    @property
    def is_timed(self) -> bool:
        """The reference executor's times mean nothing, so no choice rests on them."""
        return self.backend == "cuda"

    def forget(self) -> None:
        """Leaves the steps so far out of the counts."""
        for executor in self.executors:
            executor.forget()

    def tasks_run(self) -> dict[str, int]:
        """Counts the tasks by how they were dispatched. This waits for the device."""
        return {
            "static": sum(x.iterations * x.program.count("tasks") for x in self.executors),
            "dynamic": sum(x.claims for x in self.executors),
        }

    def wide_steps(self) -> int:
        """Counts the iterations that the wide programs have run."""
        return sum(x.iterations for x in self.executors if x.program.is_wide)

    def experts_read(self) -> int:
        """This waits for the device."""
        return sum(x.experts_read for x in self.executors)

    def fault(self) -> str | None:
        return next(filter(None, (executor.fault() for executor in self.executors)), None)

    def _check_inputs(self, inputs: StepInputs) -> None:
        if (inputs.query_starts is None) != (self.graph.max_queries == 1):
            raise ValueError(
                "query_starts must be given exactly if a request may have several rows"
            )
        device = self.graph.device
        for name, x, dtype in zip(inputs._fields, inputs, INPUT_DTYPES, strict=True):
            if x is not None and (x.dtype, x.device, x.stride(-1)) != (dtype, device, 1):
                raise UnsupportedError(f"{name} is not contiguous {dtype} on {device}")

    def _check_adjustments(self, samplings: Sequence[Sampling]) -> None:
        for x in samplings:
            if x.adjustment and not (self.tables and x.adjustment.fits(self.tables)):
                raise ValueError(f"no bound tables hold {x.adjustment}")

    def _check_cache(self, attention: AttentionShape, cache: LayerCache, block_size: int) -> None:
        shape = (attention.kv_heads, block_size, attention.head_size)
        dtype = self.graph.kv_dtype(attention.layer)
        expected = (shape, dtype, cache.keys.stride())
        if any((x.shape[1:], x.dtype, x.stride()) != expected for x in (cache.keys, cache.values)):
            raise UnsupportedError(
                f"the KV cache of {attention.layer} has blocks of {cache.keys.dtype} "
                f"{list(cache.keys.shape[1:])}, not {dtype} {list(shape)}"
            )


@contextmanager
def naming_faults(*decoders: Decoder | None) -> Iterator[None]:
    """A time-out arrives as a bare CUDA error, at whichever call comes next. This names it."""
    try:
        yield
    except Exception as error:
        for decoder in decoders:
            if decoder and (fault := decoder.fault()):
                raise KernelTimeoutError(fault) from error
        raise
