"""Binds, checks and times the megakernel, once SGLang's KV pool has its final size."""

from functools import partial
from typing import Any

import torch

from vllm_mpk.engines.sglang import quantized, support
from vllm_mpk.engines.sglang.checked_steps import CheckedSteps
from vllm_mpk.engines.sglang.launcher import Launcher
from vllm_mpk.engines.sglang.timed_steps import TimedSteps
from vllm_mpk.serving.settings import ServingSettings
from vllm_mpk.serving.start_up import checking, compiling, timing
from vllm_mpk.serving.supervisor import Supervisor


@torch.no_grad()
def checked_launcher(
    runner: Any, supervisor: Supervisor, settings: ServingSettings
) -> Launcher | None:
    """Each stage may decline."""
    compiling.load_kernels(supervisor)
    with supervisor.phases.timing("check"):
        if not (launcher := _checked(runner, supervisor)):
            return None
    if not settings.force:
        with supervisor.phases.timing("timing"):
            steps = TimedSteps(runner, launcher)
            timed = timing.TimedShapes(steps.shapes(), steps.time_shape)
            timing.time_steps(supervisor, steps.key, timed, lambda own: own)
            steps.release()
    launcher.decoder.forget()
    torch.get_device_module(runner.device).synchronize()  # Steps will use another stream.
    supervisor.log_start_up()
    return launcher if supervisor.decoder else None


def _checked(runner: Any, supervisor: Supervisor) -> Launcher | None:
    if not (decoder := supervisor.decoder):
        return None
    with supervisor.declining():
        support.require_plain_pool(runner)
        launcher = Launcher(runner, decoder)
    if supervisor.decoder and runner.model_config.quantization:
        checking.probe(supervisor, partial(quantized.probe_layers, runner.model))
    if supervisor.decoder:
        steps = CheckedSteps(runner, launcher)
        is_noisy = bool(runner.model_config.quantization or decoder.graph.kv_scales)
        comparison = checking.Comparison(launcher.caches, launcher.inputs, steps, is_noisy)
        checking.check_step(supervisor, comparison)
        steps.release()
        torch.get_device_module(runner.device).synchronize()
    return launcher if supervisor.decoder else None
