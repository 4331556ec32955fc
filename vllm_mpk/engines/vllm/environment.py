"""Variables that point vLLM at the CPU, or quieten it. It reads them when first imported."""

import logging
import os
import sys
from pathlib import Path

from vllm_mpk.engines.vllm import releases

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
    """Quietens a vLLM that a command runs for its own ends. The user's settings win."""
    for name, value in {
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }.items():
        os.environ.setdefault(name, value)
    # vLLM logs a missing CPU library before it reads its level, and torch a missing CUDA toolkit.
    # The plugin needs neither.
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)


def use_cpu() -> None:
    os.environ.update(CPU_VARIABLES)
    if releases.series() < (0, 28):
        # These releases ignore VLLM_TARGET_DEVICE, so a platform plugin is put on the path of this
        # process and its children. An installed one would load in every server.
        folder = str(Path(__file__).with_name("cpu_platform"))
        sys.path.append(folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), folder]))


def cpu_platform() -> str:
    """This is the entry point of that platform plugin."""
    return "vllm.platforms.cpu.CpuPlatform"


def use_cpu_if_no_gpu() -> bool:
    import torch

    if torch.cuda.device_count():
        return False
    use_cpu()
    return True
