"""Points vLLM at the CPU where there is no GPU. vLLM reads this when it is first imported."""

import os

from vllm_mpk.engines.vllm.versions import release

CPU_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
CPU_NOTICE = (
    "No GPU found. Decoding runs on the reference executor, which shows correctness, not speed."
)


def use_cpu() -> None:
    os.environ.update(CPU_VARIABLES)
    release().use_cpu_platform()


def use_cpu_if_no_gpu() -> bool:
    import torch

    if torch.cuda.device_count():
        return False
    use_cpu()
    return True
