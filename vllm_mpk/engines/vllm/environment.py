"""Variables that point vLLM at the CPU, or quieten it. It reads them when first imported."""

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


def use_quiet_loopback() -> None:
    """For commands that run vLLM for their own ends. The user's settings win."""
    for name, value in {
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }.items():
        os.environ.setdefault(name, value)


def use_cpu() -> None:
    os.environ.update(CPU_VARIABLES)
    release().use_cpu_platform()


def use_cpu_if_no_gpu() -> bool:
    import torch

    if torch.cuda.device_count():
        return False
    use_cpu()
    return True
