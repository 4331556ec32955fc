import os
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vllm_mpk.engines.vllm.versions.v0_35 import Release


def cpu_platform() -> str:
    return "vllm.platforms.cpu.CpuPlatform"


class Release026(Release):
    own_sampler_requests = ("those with stop strings or a seed",)
    kv_layouts = ("NHD",)

    def use_cpu_platform(self) -> None:
        """It ignores VLLM_TARGET_DEVICE, so a platform plugin is put on the path of this process
        and its children. An installed one would load in every server."""
        folder = str(Path(__file__).with_name("cpu_platform"))
        sys.path.append(folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), folder]))

    def patch_for_cpu(self) -> None:
        import torch
        from vllm.triton_utils import tl
        from vllm.v1.worker.gpu.sample import gumbel

        # Triton's interpreter has no device library.
        gumbel.tldevice = SimpleNamespace(log1p=lambda x: tl.log(1 + x.to(tl.float64)).to(x.dtype))
        # Pipeline stages call more of CUDA's streams than its stand-ins have.
        for name in ("wait_event", "record_event", "synchronize"):
            setattr(torch.cuda.Stream, name, lambda *args: None)
        setattr(torch.Tensor, "record_stream", lambda *args: None)  # noqa: B010

    def add_serve_flags(self, parser: ArgumentParser) -> Any:
        from vllm.entrypoints.openai.cli_args import make_arg_parser

        return make_arg_parser(parser)

    def unsupported(self, config: Any) -> Iterator[str]:
        if not config.use_v2_model_runner:
            features = ", ".join(config._get_v2_model_runner_unsupported_features())
            cause = f", for {features}" if features else " (set VLLM_USE_V2_MODEL_RUNNER=1)"
            yield f"vLLM chose its V1 model runner{cause}"

    def extends_kv_cache(self, config: Any) -> bool:
        return False

    def kv_layout(self, config: Any) -> str:
        from vllm.config import set_current_vllm_config
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        with set_current_vllm_config(config):
            return get_kv_cache_layout()

    def kv_caches(self, runner: Any) -> dict[str, Any]:
        layers = runner.compilation_config.static_forward_context
        return {
            name: layer.kv_cache for name, layer in layers.items() if hasattr(layer, "kv_cache")
        }

    def logits_method(self, runner: Any) -> tuple[Any, str]:
        return runner.model, "compute_logits"

    def as_request_indices(self, tensor: Any) -> Any:
        return tensor.int()

    def changes_sampling(self, runner: Any) -> bool:
        return False  # what could takes the V1 runner

    def needs_own_sampler(self, settings: Any) -> bool:
        """It keeps a step's tokens past a stop string, and draws other noise from a seed."""
        return bool(settings.stop) or (settings.seed is not None and settings.temperature > 0)

    def most_running(self, scheduler: Any) -> int:
        return scheduler.max_num_running_reqs

    def hold_finishing(self, scheduler: Any, requests: Iterator[Any]) -> None:
        """It takes the tokens of a burst for drafts, which might be rejected."""
        for request in requests:
            request.next_decode_eligible_step = scheduler.current_step + 2

    def count_steps_in_flight(self, request: Any, steps: int) -> None:
        pass

    def settle_preempted(self, request: Any, budget: int, decoded: int, overlapped: bool) -> bool:
        if request.async_tokens_to_discard:  # by a cache reset: set in tokens, but spent in steps
            request.async_tokens_to_discard -= budget - 1
        elif not request.num_computed_tokens:  # its output arrives before it can resume
            request.num_output_placeholders -= (budget - decoded) * overlapped
        else:
            return False
        return True
