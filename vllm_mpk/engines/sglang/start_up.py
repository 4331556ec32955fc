"""Binds, checks and times the megakernel, once SGLang's KV pool has its final size."""

from functools import partial
from typing import Any

import torch

from vllm_mpk.engines.sglang import quantized, support
from vllm_mpk.engines.sglang.checked_steps import CheckedSteps
from vllm_mpk.engines.sglang.launcher import Launcher
from vllm_mpk.engines.sglang.timed_steps import TimedSteps
from vllm_mpk.serving.settings import ServingSettings
from vllm_mpk.serving.supervisor import Supervisor


@torch.no_grad()
def checked_launcher(
    runner: Any, supervisor: Supervisor, settings: ServingSettings
) -> Launcher | None:
    """Each stage may decline."""
    if not (decoder := supervisor.decoder):
        return None
    with supervisor.declining():
        support.require_plain_pool(runner)
        launcher = Launcher(runner, decoder)
    if supervisor.decoder and runner.model_config.quantization:
        supervisor.probe(partial(quantized.probe_layers, runner.model))
    if supervisor.decoder:
        checked = CheckedSteps(runner, launcher)
        is_noisy = runner.model_config.quantization or decoder.graph.kv_scales
        supervisor.check(
            launcher.caches,
            launcher.inputs,
            checked.decode_on_stock,
            checked.decode_on_megakernel,
            checked.repeat_on_stock if is_noisy else None,
        )
        checked.release()
    if supervisor.decoder and not settings.force:
        timed = TimedSteps(runner, launcher)
        supervisor.time_paths(timed.key, timed.shapes(), timed.time_shape, lambda own: own)
        timed.release()
    torch.get_device_module(runner.device).synchronize()  # Steps will use another stream.
    return launcher if supervisor.decoder else None
