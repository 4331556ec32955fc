"""What the tests of `check` on quantised models share."""

from engines import inspect_models_in_this_process

from vllm_mpk.targets.gpus import KNOWN

GPU = KNOWN["h100"]._replace(sms=6)
ROTATION = {"type": "hadamard", "apply": [{"targets": ["re:.*o_proj"], "location": "input"}]}


def dry_run(path, *flags, gpu=GPU):
    from vllm_mpk.engines.vllm.offline.dry_run import dry_run

    inspect_models_in_this_process()
    return dry_run([str(path), "--no-mpk-prefill", *flags], gpu)
