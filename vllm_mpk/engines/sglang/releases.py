"""Which releases of SGLang the plugin takes. Importing this module does not import SGLang."""

from collections.abc import Iterator
from importlib.metadata import version

from packaging.version import Version

from vllm_mpk.engines.signatures import Signatures, changes_from

TESTED = Version("1.0.1")

# SGLang only logs a hook that it cannot apply, and a burst would then lose tokens.
_HOOKS: Signatures = {
    "sglang.srt.managers.scheduler": {
        "Scheduler.__init__": (),
        "Scheduler.init_tp_model_worker": (),
        "Scheduler.init_memory_pools": (),
        "Scheduler.run_event_loop": (),
        "Scheduler.run_batch": ("batch",),
        "Scheduler.process_batch_result": ("batch", "result"),
        "Scheduler.process_input_requests": ("recv_reqs",),
        "Scheduler.get_internal_state": ("recv_req",),
        "Scheduler.set_internal_state": ("recv_req",),
    },
    "sglang.srt.managers.scheduler_components.batch_result_processor": {
        "SchedulerBatchResultProcessor.process_batch_result_decode": ("batch", "result"),
    },
    "sglang.srt.managers.tokenizer_manager": {
        "TokenizerManager.__init__": (),
        "TokenizerManager.set_internal_state": (),
    },
    "sglang.srt.model_executor.model_runner": {
        "ModelRunner._forward_raw": ("forward_batch", "pp_proxy_tensors"),
        "ModelRunner.sample": ("logits_output", "forward_batch"),
    },
    "sglang.srt.mem_cache.allocation": {
        "alloc_token_slots": ("tree_cache", "num_tokens"),
        "alloc_paged_token_slots_extend": ("tree_cache", "prefix_lens", "prefix_lens_cpu"),
    },
    "sglang.srt.entrypoints.server_utils": {"add_prometheus_middleware": ("app",)},
}


def installed() -> Version:
    return Version(version("sglang"))


def refusal_causes() -> Iterator[str]:
    """A later patch release is taken if it has the hooks. A nightly build is a later release's."""
    release, series = installed(), f"{TESTED.major}.{TESTED.minor}"
    if release.release[:2] != TESTED.release[:2] or release < TESTED or release.is_prerelease:
        yield f"SGLang {release} is untested (use {TESTED}, or a later patch release of {series})"
    elif release.public != TESTED.public:
        yield from (f"SGLang {release} differs from {TESTED}: {x}" for x in changes_from(_HOOKS))
