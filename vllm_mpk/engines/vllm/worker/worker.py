"""vLLM's worker, extended: it compiles the model, obeys each step's route and keeps the counts."""

from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm_mpk.engines.vllm import support
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.engines.vllm.versions import release
from vllm_mpk.engines.vllm.worker.faults import name_faults_of
from vllm_mpk.engines.vllm.worker.skipped import SkippedBursts
from vllm_mpk.ir.graph import Graph
from vllm_mpk.ops.sampling import as_int64
from vllm_mpk.runtime.decoder import Decoder, naming_faults
from vllm_mpk.serving.supervisor import Supervisor

if current_platform.is_cpu():
    from vllm_mpk.engines.vllm.worker.cpu import Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

if TYPE_CHECKING:
    from vllm_mpk.engines.vllm.worker.takeover import Takeover

logger = init_logger("vllm.mpk")  # vLLM prints only its own loggers

UNTRIED_ACROSS_GPUS = (
    "The megakernel's tensor and pipeline parallelism have been tested only on one GPU and on "
    "CPUs, never across real GPUs. Compare with stock (vllm-mpk ab) before you rely on them."
)


def _fit_to_runner(settings: Any, max_model_len: int) -> None:
    """vLLM accepts values that overflow its runner's arrays, which would kill the engine."""
    if settings is not None:  # a pooling request has none
        settings.max_tokens = min(settings.max_tokens, max_model_len)
        settings.seed = settings.seed and as_int64(settings.seed)


class MpkWorker(Worker):
    """Modules that need vLLM's internals load after the version check, so a fallback can serve."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        refusal = None if Settings.of(self.vllm_config).fallback else support.refusal
        self._supervisor = Supervisor("vLLM", logger, refusal)
        if self._has_peers and support.is_tested_version():  # otherwise all will decline
            from vllm_mpk.engines.vllm.worker.agreement import first_cause

            self._supervisor.agree = first_cause
        self._takeover: Takeover | None = None
        self._skipped = SkippedBursts()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with self._supervisor.declining():
            support.require_supported(self.vllm_config)
        super().load_model(*args, **kwargs)
        self._supervisor.compile(self._trace, support.spare_sms(self.vllm_config))
        if self._decoder and self._has_peers:
            from vllm_mpk.engines.vllm.worker.agreement import connect

            with self._supervisor.declining():
                connect(self._decoder)
                logger.warning(UNTRIED_ACROSS_GPUS)

    def compile_or_warm_up_model(self) -> Any:
        if not self._decoder:
            return super().compile_or_warm_up_model()
        from vllm_mpk.engines.vllm.worker.takeover import warm_up_bursts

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
        for request in scheduler_output.scheduled_new_reqs:
            _fit_to_runner(request.sampling_params, self.model_config.max_model_len)
        with naming_faults(self._decoder):
            return self._obey(scheduler_output)

    def _obey(self, scheduler_output: Any) -> Any:
        if (order := getattr(scheduler_output, "mpk_order", None)) is None:
            return super().execute_model(scheduler_output)
        route = order.route
        on_stock = bool(route.fallback) or not self._supervisor.enabled
        self._skipped.correct(scheduler_output, order, on_stock)
        if self._takeover and not on_stock:
            with self._takeover.step(order):
                return super().execute_model(scheduler_output)
        self._supervisor.count_stock_step(route.fallback, route.batch.decode_rows)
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
            self._takeover.report_in(output, self._supervisor.enabled)
            name_faults_of(output, self._decoder)
        return output

    def shutdown(self) -> None:
        # vLLM may have met the CUDA error outside a step.
        if self._decoder and (fault := self._decoder.fault()):
            logger.error(fault)
        self._supervisor.decoder = self._takeover = None
        super().shutdown()

    def mpk_status(self) -> dict[str, Any]:
        if not (takeover := self._takeover):
            return self._supervisor.status(self.device)
        bursts = dict(sorted(takeover.bursts.items()))
        return self._supervisor.status(
            self.device, tokens=takeover.tokens, launches=takeover.launches, bursts=bursts
        )

    def mpk_enable(self, enabled: bool, if_flips: int | None = None) -> dict[str, Any]:
        """The flip is in force from the next step. Returns the status."""
        accepted = self._supervisor.enable(enabled, if_flips)
        return {**self.mpk_status(), "accepted": accepted}

    @property
    def _decoder(self) -> Decoder | None:
        return self._supervisor.decoder

    @property
    def _has_peers(self) -> bool:
        return self.parallel_config.world_size > 1

    def _trace(self) -> Graph:
        from vllm_mpk.engines.vllm.worker.model import trace_model

        return trace_model(self.model_runner.get_model(), self.vllm_config)

    def _take_over(self) -> None:
        """Once the KV cache has its final size and place, and only if the self-check passes."""
        if not (decoder := self._decoder):
            return
        from vllm_mpk.engines.vllm.worker.memory import layer_caches, received, step_inputs
        from vllm_mpk.engines.vllm.worker.scratch import decode_on_stock
        from vllm_mpk.engines.vllm.worker.takeover import Takeover

        with self._supervisor.declining():
            memory = layer_caches(self.model_runner), step_inputs(self.model_runner)
            decoder.bind(*memory, received(self.model_runner))
        if self._decoder:
            self._supervisor.check(*memory, partial(decode_on_stock, self))
        if self._decoder:
            self._takeover = Takeover(self.model_runner, decoder)
