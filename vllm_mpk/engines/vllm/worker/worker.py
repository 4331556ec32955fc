"""vLLM's worker, which also compiles the model, checks and times the kernel, and uses it."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform

from vllm_mpk.engines.vllm import patches, releases, support
from vllm_mpk.engines.vllm.settings import ITL_FLAG, Settings
from vllm_mpk.engines.vllm.worker.paths import PathSelector
from vllm_mpk.engines.vllm.worker.weight_copies import WeightCopies
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.decoder import Decoder, naming_faults
from vllm_mpk.runtime.probes import nan_cause
from vllm_mpk.serving.start_up import compiling
from vllm_mpk.serving.supervisor import Supervisor

if current_platform.is_cpu():
    from vllm_mpk.engines.vllm.worker.cpu import Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger("vllm.mpk")  # vLLM prints only its own loggers.

UNTRIED_ACROSS_GPUS = (
    "The megakernel's tensor and pipeline parallelism have been tested only on one GPU and on "
    "CPUs, never across real GPUs. Compare with stock (vllm-mpk ab) before you rely on them."
)


class MpkWorker(Worker):
    """Modules that need vLLM's internals load only after the probe, so a fallback can serve."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = Settings.of(self.vllm_config)
        refusal = None if self._settings.fallback else support.refusal
        self._supervisor = Supervisor(
            "vLLM",
            logger,
            refusal,
            untested=releases.forward_only_cause(),
            enabled=not self._settings.start_disabled,
        )
        self._selector: PathSelector | None = None  # Steps before it exists are warm-ups.
        self._copies = WeightCopies(logger)

    # Start-up, in the order in which vLLM calls it.

    def _make_model_runner(self, *args: Any, **kwargs: Any) -> Any:
        if self._config_cause:
            return super()._make_model_runner(*args, **kwargs)
        from vllm_mpk.engines.vllm.worker.runner import MpkModelRunner

        return MpkModelRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if self._has_peers and not any(releases.refusal_causes()):  # Otherwise all decline alike.
            from vllm_mpk.engines.vllm.worker.ranks import agreed_cause

            self._supervisor.agree = agreed_cause
        with self._supervisor.declining():
            if self._config_cause:
                raise UnsupportedError(self._config_cause)
            self._require_our_runner()
        with self._loading():
            super().load_model(*args, **kwargs)
        spare_sms = support.spare_sms(self.vllm_config)
        supervisor = self._supervisor
        compiling.compile_step(supervisor, self._trace, spare_sms)
        if self._decoder and (speculation := self.vllm_config.speculative_config):
            drafts = speculation.num_speculative_tokens
            compiling.compile_rounds(supervisor, speculation.method, drafts, self._trace_round)
        if self._decoder and self._settings.prefill:
            prefill_graph = partial(support.prefill_graph, config=self.vllm_config)
            compiling.compile_prefill(supervisor, prefill_graph)
        if self._decoder and self.vllm_config.lora_config:
            compiling.compile_adapted(supervisor, self._adapted_graph, spare_sms)
        self._release_unread_copies()

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        """vLLM has compiled its model by now, beside NVRTC, and may still resize its KV cache."""
        compiling.load_kernels(self._supervisor)
        if self._decoder and self._has_peers:
            from vllm_mpk.engines.vllm.worker.ranks import connect

            with self._supervisor.declining():
                for decoder in self._supervisor.decoders:
                    connect(decoder)
                logger.warning(UNTRIED_ACROSS_GPUS)
        self._release_unread_copies()
        self._copies.log()
        self._supervisor.note_copies(self._copies.sizes)
        if self._decoder and releases.is_tested() and not self.model_runner.use_pp:
            self.model_runner.warm_up_bursts()
        times = super().compile_or_warm_up_model(*args, **kwargs)
        if not getattr(self.cache_config, "enable_extensible_kv_cache", False):
            self._finish_start_up()
        return times

    def extend_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().extend_kv_cache(*args, **kwargs)
        self._finish_start_up()

    # Serving.

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        execute = super().execute_model
        if not self._selector:
            return execute(scheduler_output, *args, **kwargs)
        # An empty step may come during sleep.
        if self._copies.pool_tags and scheduler_output.total_num_scheduled_tokens:
            self._copies.refresh_packed()
        with self._naming_faults(), self._selector.on_its_path(scheduler_output):
            return execute(scheduler_output, *args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with self._naming_faults():
            output = super().sample_tokens(*args, **kwargs)
        return self._selector.wrap_output(output) if self._selector else output

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self._copies.repacked.watch()
        with self._updating_weights():
            super().reload_weights(*args, **kwargs)

    def start_weight_update(self, *args: Any, **kwargs: Any) -> None:
        self._copies.repacked.watch()
        super().start_weight_update(*args, **kwargs)

    def finish_weight_update(self, *args: Any, **kwargs: Any) -> None:
        with self._updating_weights():
            super().finish_weight_update(*args, **kwargs)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """New weights often follow, so packing waits for those, or for the next step."""
        if tags is None or "weights" in tags:
            tags = tags and [*tags, *self._copies.pool_tags]
            self._copies.mark_stale()
        super().wake_up(tags)

    def shutdown(self) -> None:
        # vLLM may have met the CUDA error outside a step.
        for decoder in self._supervisor.decoders:
            if fault := decoder.fault():
                logger.error(fault)
        self._supervisor.decoder = self._supervisor.rounds = self._supervisor.prefill = None
        self._supervisor.adapted = self._selector = None
        self._copies.release()
        super().shutdown()

    def mpk_status(self) -> dict[str, Any]:
        launcher = self._selector and self._selector.launcher
        counts = launcher.counts() if launcher else {}
        status = self._supervisor.status(self.device, **counts) | self._set_up
        return {**status, "itl": self._itl_status()}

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

    @cached_property
    def _set_up(self) -> dict[str, Any]:
        settings = asdict(self._settings)
        del settings["base_scheduler"]  # No flag of ours sets it.
        versions = {name: importlib.metadata.version(name) for name in ("vllm-mpk", "torch")}
        return {"versions": {**versions, "vllm": str(releases.installed())}, "settings": settings}

    @cached_property
    def _config_cause(self) -> str | None:
        return support.refusal_cause(self.vllm_config)

    def _itl_status(self) -> dict[str, Any] | None:
        if not (self._selector and (costs := self._selector.step_costs)):
            return None
        pacing = self._selector.pacing._asdict()
        return {"target_ms": self._settings.itl_target, **pacing, "costs": asdict(costs)}

    def _naming_faults(self) -> AbstractContextManager[None]:
        return naming_faults(*self._supervisor.decoders)

    def _require_our_runner(self) -> None:
        from vllm_mpk.engines.vllm.worker.runner import ModelRunner, MpkModelRunner

        if type(self.model_runner) is ModelRunner:
            patches.adopt_runner(self.model_runner, MpkModelRunner)
        if not isinstance(self.model_runner, MpkModelRunner):
            raise UnsupportedError(f"vLLM chose {type(self.model_runner).__name__} as its runner")

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with ExitStack() as stack:
            if not self._supervisor.declined:
                stack.enter_context(self._copies.repacked.loading())
                if self.load_config.load_format == "dummy" and self.vllm_config.quant_config:
                    from vllm_mpk.engines.vllm.worker.dummy_weights import usable_dummy_weights

                    stack.enter_context(usable_dummy_weights())
            yield

    def _trace(self) -> Graph:
        from vllm_mpk.engines.vllm.worker.trace import trace_model

        graph = trace_model(self.model_runner.get_model(), self.vllm_config)
        self.model_runner.use_our_model_state()
        self._copies.require_room(graph, self)
        return self._packed(graph)

    def _trace_round(self) -> Graph:
        from vllm_mpk.engines.vllm.worker.drafters import trace_round

        runner = self.model_runner
        if cause := next(support.verification_only_causes(self.vllm_config), None):
            raise UnsupportedError(cause)
        if not runner.has_ordinary_sampler():
            raise UnsupportedError("vLLM's sampler is not its ordinary one")
        return self._packed(trace_round(runner.get_model(), runner.speculator, self.vllm_config))

    def _adapted_graph(self, graph: Graph) -> Graph:
        from vllm_mpk.engines.vllm.worker.lora_slots import adapted_graph

        return adapted_graph(graph, self.model_runner.get_model(), self.vllm_config)

    def _packed(self, graph: Graph) -> Graph:
        return self._copies.pack(graph, self) if self._settings.pack_weights else graph

    def _release_unread_copies(self) -> None:
        before = sum(self._copies.sizes.values())
        if not self._decoder:
            self._copies.release()
        elif not self._supervisor.rounds:
            self._copies.repacked.release_all_but(self.model_runner.get_model())
        if freed := before - sum(self._copies.sizes.values()):
            self.model_runner.model_memory_usage -= freed

    @contextmanager
    def _updating_weights(self) -> Iterator[None]:
        """A worker whose update fails must still answer its peers."""
        self._copies.mark_stale()
        cause = None
        try:
            yield
            nans = (nan_cause(x.graph) for x in self._supervisor.decoders)
            cause = self._copies.follow_update() or next(filter(None, nans), None)
        finally:
            if self._decoder and not self._supervisor.declined:
                self._supervisor.withdraw(cause)

    def _finish_start_up(self) -> None:
        """The KV cache now has its final size and place."""
        supervisor, self._selector = self._supervisor, None
        launcher = prefill = costs = None
        if self._decoder:
            with supervisor.declining():
                from vllm_mpk.engines.vllm.worker.start_up import start_launchers
        if self._decoder:
            launcher, prefill, costs = start_launchers(self, supervisor, self._settings)
        self._release_unread_copies()
        self._selector = PathSelector(supervisor, launcher, self.vllm_config, prefill)
        self._selector.step_costs = costs
        supervisor.log_start_up()
        if self._settings.itl_target and not launcher:
            logger.warning("%s has no effect, since stock serves.", ITL_FLAG)
