"""These run in a process of their own, since importing SGLang patches transformers."""

import json

from vllm_mpk.cli import check
from vllm_mpk.runtime.kernel_build import build_nothing
from vllm_mpk.targets.gpus import KNOWN


def answer_to(arguments, gpu):
    """Returns the JSON of `check`, with the bytes that its floors are rounded from."""
    result = check._dry_run(arguments, KNOWN[gpu], build_nothing)
    report = check._report(result, False, check._architecture(result, arguments))
    sizes = {x: getattr(result, x) for x in ("weight_bytes", "position_bytes", "saved_by_fp8")}
    return json.loads(json.dumps(report)) | sizes


def causes_against(release, changed_hook=None):
    """Has SGLang pose as another release, in which a method of the scheduler may have changed."""
    from sglang.srt.managers.scheduler import Scheduler

    from vllm_mpk.engines.sglang import releases
    from vllm_mpk.frontend.trace_patches import TracePatches

    with TracePatches() as patches:
        patches.replace_attribute(releases, "version", lambda _: release)
        if changed_hook:
            patches.replace_attribute(Scheduler, changed_hook, lambda self, step: None)
        return [*releases.refusal_causes()]
