"""vLLM's worker, extended: it compiles the model, obeys each step's route and keeps the counts."""

import functools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm_mpk.compiler.costs import untuned
from vllm_mpk.engines.vllm import support
from vllm_mpk.engines.vllm.faults import name_faults_of, naming_faults
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.engines.vllm.skipped import SkippedBursts
from vllm_mpk.engines.vllm.versions import release
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.self_check import self_check

if current_platform.is_cpu():
    from vllm_mpk.engines.vllm.cpu import Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

if TYPE_CHECKING:
    from vllm_mpk.engines.vllm.takeover import Takeover

logger = init_logger("vllm.mpk")  # vLLM prints only its own loggers

UNTRIED_ACROSS_GPUS = (
    "The megakernel's tensor and pipeline parallelism have been tested only on one GPU and on "
    "CPUs, never across real GPUs. Compare with stock (vllm-mpk ab) before you rely on them."
)


class MpkWorker(Worker):
    """Modules that need vLLM's internals load after the version check, so a fallback can serve."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._decoder: Decoder | None = None
        self._takeover: Takeover | None = None
        self._declined: str | None = None
        self._enabled = True
        self._skipped = SkippedBursts()
        self._compiled: dict[str, Any] = {}
        self._fallbacks: Counter[str] = Counter()
        self._stock_steps: Counter[str] = Counter()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with self._declining():
            support.require_supported(self.vllm_config)
        super().load_model(*args, **kwargs)
        if not self._declined:
            with self._declining():
                self._compile()  # before vLLM sizes the KV cache from the memory that is left
        if self._decoder and self._has_peers:
            from vllm_mpk.engines.vllm.agreement import connect

            with self._declining():
                connect(self._decoder)
                logger.warning(UNTRIED_ACROSS_GPUS)

    def compile_or_warm_up_model(self) -> Any:
        if not self._decoder:
            return super().compile_or_warm_up_model()
        from vllm_mpk.engines.vllm.takeover import warm_up_bursts

        if self.parallel_config.pipeline_parallel_size == 1:
            warm_up_bursts(self.model_runner)
        times = super().compile_or_warm_up_model()
        if not release().extends_kv_cache(self.vllm_config):
            self._take_over()
        return times

    def extend_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().extend_kv_cache(*args, **kwargs)
        self._take_over()

    def execute_model(self, scheduler_output: Any) -> Any:
        with naming_faults(self._decoder):
            return self._obey(scheduler_output)

    def _obey(self, scheduler_output: Any) -> Any:
        if (order := getattr(scheduler_output, "mpk_order", None)) is None:
            return super().execute_model(scheduler_output)
        route = order.route
        on_stock = bool(route.fallback) or not self._enabled
        self._skipped.correct(scheduler_output, order, on_stock)
        if self._takeover and not on_stock:
            with self._takeover.step(order):
                return super().execute_model(scheduler_output)
        reason = route.fallback if self._enabled else None
        reason = reason or ("unsupported" if self._declined else "disabled")
        self._stock_steps[reason] += 1
        self._fallbacks[reason] += route.batch.decode_rows
        return super().execute_model(scheduler_output)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with naming_faults(self._decoder):
            output = super().sample_tokens(*args, **kwargs)
        if (
            self._decoder
            and self._takeover
            and self._decoder.graph.logits.size
            and output is not None
        ):
            self._takeover.report_in(output, self._enabled)
            name_faults_of(output, self._decoder)
        return output

    def shutdown(self) -> None:
        # vLLM may have met the CUDA error outside a step.
        if self._decoder and (fault := self._decoder.fault()):
            logger.error(fault)
        self._decoder = self._takeover = None
        super().shutdown()

    def mpk_status(self) -> dict[str, Any]:
        return {
            "enabled": self._enabled,
            "backend": self._decoder and self._decoder.backend,
            "device": self._device_name,
            "declined": self._declined,
            "tokens": self._takeover.tokens if self._takeover else 0,
            "launches": self._takeover.launches if self._takeover else 0,
            "bursts": dict(sorted(self._takeover.bursts.items())) if self._takeover else {},
            "tasks": self._decoder.tasks_run() if self._decoder else {"static": 0, "dynamic": 0},
            "experts": self._decoder.experts_read() if self._decoder else 0,
            "fallbacks": dict(+self._fallbacks),
            "stock_steps": dict(self._stock_steps),
            "program": self._compiled,
        }

    def mpk_enable(self, enabled: bool) -> dict[str, Any]:
        """In force from the next step. Returns the status."""
        if not isinstance(enabled, bool):
            raise TypeError(f"mpk_enable takes True or False, not {enabled!r}")
        if enabled and self._declined:
            raise UnsupportedError(f"the megakernel was declined at start-up: {self._declined}")
        self._enabled = enabled
        return self.mpk_status()

    @property
    def _has_peers(self) -> bool:
        return self.parallel_config.world_size > 1

    @functools.cached_property
    def _device_name(self) -> str:
        return "cpu" if current_platform.is_cpu() else torch.cuda.get_device_name(self.device)

    def _compile(self) -> None:
        from vllm_mpk.engines.vllm.model import trace_model

        started = time.monotonic()
        self._decoder = Decoder(trace_model(self.model_runner.get_model(), self.vllm_config))
        program = self._decoder.executors[0].program
        self._compiled = {
            **program.size,
            "kernels": self._decoder.kernels,
            "compile_seconds": round(time.monotonic() - started, 1),
            "tuning": program.tuning.changes_from(untuned(self._decoder.graph)),
        }
        logger.info(
            "Compiled the decode step for the %(backend)s executor in %(compile_seconds)s s: "
            "%(operators)d operators, %(tasks)d tasks, %(events)d events, %(sms)d SMs; "
            "%(compiled)d kernels compiled, %(cached)d from the cache.",
            {"backend": self._decoder.backend, **self._compiled, **self._decoder.kernels},
        )
        if self._decoder.backend == "reference":
            logger.warning("No GPU: the reference executor shows correctness, not speed.")

    def _take_over(self) -> None:
        """Once the KV cache has its final size and place, and only if the self-check passes."""
        if not (decoder := self._decoder):
            return
        from vllm_mpk.engines.vllm.memory import layer_caches, received, step_inputs
        from vllm_mpk.engines.vllm.scratch import decode_on_stock
        from vllm_mpk.engines.vllm.takeover import Takeover

        with self._declining():
            memory = layer_caches(self.model_runner), step_inputs(self.model_runner)
            decoder.bind(*memory, received(self.model_runner))
        if self._declined:
            return
        with self._declining(), naming_faults(decoder):
            split = max(decoder.tuning.split_from, 2 * decoder.tuning.min_span)
            stock = decode_on_stock(self, max(decoder.executors[0].row_limits), split)
            errors = self._compiled["self_check"] = self_check(decoder, *memory, stock)
            logger.info("The start-up check passed. Worst errors against stock: %s", errors)
        if not self._declined:
            self._takeover = Takeover(self.model_runner, decoder)

    @contextmanager
    def _declining(self) -> Iterator[None]:
        """If one worker declines, all do. So each block is entered by all, and one that needs
        its peers midway must not decline before that."""
        cause = None
        try:
            yield
        except UnsupportedError as error:
            cause = str(error)
        if self._has_peers and support.is_tested_version():  # otherwise all have declined
            from vllm_mpk.engines.vllm.agreement import first_cause

            cause = first_cause(cause)
        if not cause:
            return
        if not Settings.of(self.vllm_config).fallback:
            raise support.refusal(UnsupportedError(cause))
        logger.warning("Serving on stock vLLM, without the megakernel: %s.", cause)
        self._declined, self._enabled, self._decoder, self._compiled = cause, False, None, {}
