"""Compiles a server's decoders. Their kernels build while the engine does its own compiling."""

from collections.abc import Callable
from functools import partial
from logging import INFO, LoggerAdapter
from typing import Any

from vllm_mpk.compiler.tuning import untuned
from vllm_mpk.ir.graph import Graph
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.serving.supervisor import Supervisor
from vllm_mpk.targets.gpus import Gpu, warn_once_if_untested


class _AboutAdapters(LoggerAdapter[Any]):
    def process(self, msg: Any, kwargs: Any) -> Any:
        return f"Steps with LoRA adapters: {msg}", kwargs


def compile_step(supervisor: Supervisor, trace: Callable[[], Graph], spare_sms: int = 0) -> None:
    """Call it before the engine sizes its KV cache from the memory that is left."""
    if supervisor.declined:
        return
    with supervisor.declining():
        decoder = _started(supervisor, trace, supervisor.program, spare_sms=spare_sms)
        supervisor.decoder = decoder
        if decoder.backend == "reference" and not supervisor.is_optional:
            supervisor.logger.warning(
                "No GPU: the reference executor shows correctness, not speed."
            )
        if decoder.graph.rank.index == 0 and not supervisor.is_optional:
            warn_once_if_untested(Gpu.at(decoder.graph.device), supervisor.logger)


def compile_rounds(
    supervisor: Supervisor, method: str, drafts: int, trace: Callable[[], Graph]
) -> None:
    """Call it right after `compile_step`, if the engine has a drafter."""
    figures: dict[str, Any] = {}
    speculation = {"method": method, "drafts": drafts, "verification_only": None, "round": figures}
    supervisor.program["speculation"] = speculation
    with supervisor.declining_rounds():
        supervisor.rounds = _started(supervisor, trace, figures)


def compile_prefill(supervisor: Supervisor, graph_of: Callable[[Graph], Graph]) -> None:
    """Call it after `compile_step`, if the engine can launch steps with prompt tokens."""
    step = supervisor.decoder
    assert step is not None
    figures = supervisor.program["prefill"] = {"declined": None}
    with supervisor.declining_prefill(INFO):  # Many a server has a feature that rules these out.
        graph = partial(graph_of, step.graph)
        supervisor.prefill = _started(supervisor, graph, figures, workspace=step.wide_workspace)


def compile_adapted(
    supervisor: Supervisor, with_slots: Callable[[Graph], Graph], spare_sms: int
) -> None:
    """Call it after `compile_step`, if the engine takes LoRA adapters."""
    assert supervisor.decoder is not None
    supervisor.adapted = Supervisor(
        supervisor.engine,
        _AboutAdapters(supervisor.logger),
        refusal=None,
        agree=supervisor.agree,
        is_optional=True,
        phases=supervisor.phases,
    )
    compile_step(supervisor.adapted, partial(with_slots, supervisor.decoder.graph), spare_sms)


def load_kernels(supervisor: Supervisor) -> None:
    """Waits for NVRTC. Call it as late as possible, but before any other use of the decoders."""
    if supervisor.decoder:
        with supervisor.declining():
            _load(supervisor, "the decode step", supervisor.decoder, supervisor.program)
    if supervisor.rounds:
        with supervisor.declining_rounds():
            figures = supervisor.program["speculation"]["round"]
            _load(supervisor, "a speculative round", supervisor.rounds, figures)
    if supervisor.prefill:
        with supervisor.declining_prefill():
            figures = supervisor.program["prefill"]
            _load(supervisor, "a step with prompt tokens", supervisor.prefill, figures)
    if supervisor.adapted:
        load_kernels(supervisor.adapted)


def _started(
    supervisor: Supervisor, trace: Callable[[], Graph], figures: dict[str, Any], **options: Any
) -> Decoder:
    phases, earlier = supervisor.phases, supervisor.phases.total
    with phases.timing("trace"):
        graph = trace()
    with phases.timing("compile"):
        decoder = Decoder(graph, for_server=True, **options)
    figures["compile_seconds"] = phases.total - earlier
    return decoder


def _load(supervisor: Supervisor, name: str, decoder: Decoder, figures: dict[str, Any]) -> None:
    """Completes the decoder's `figures` for the status."""
    phases, earlier = supervisor.phases, supervisor.phases.total
    with phases.timing("build"):
        wide_failure = decoder.load_kernels()
    program = decoder.executors[0].program
    figures.update(
        program.size,
        max_tokens=decoder.max_rows,
        kernels=decoder.kernels,
        compile_seconds=round(figures["compile_seconds"] + phases.total - earlier, 1),
        tuning=program.tuning.changes_from(untuned(decoder.graph)),
    )
    if wide_failure:
        figures["wide_declined"] = wide_failure
        supervisor.logger.warning(
            "With more than %d tokens, %s runs on stock, since a wide kernel cannot be built: %s.",
            decoder.max_rows,
            name,
            wide_failure,
        )
    supervisor.logger.info(
        "Compiled %(name)s for the %(backend)s executor in %(compile_seconds)s s: "
        "%(operators)d operators, %(tasks)d tasks, %(events)d events, %(sms)d SMs; "
        "%(compiled)d kernels compiled, %(cached)d from the cache.",
        {"name": name, "backend": decoder.backend, **figures, **decoder.kernels},
    )
