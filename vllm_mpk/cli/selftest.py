"""`vllm-mpk selftest` tries the kernel on this GPU, and prints a report in Markdown."""

import importlib.metadata
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from cuda.bindings import driver, nvrtc

from vllm_mpk.errors import UnsupportedError, describe_bytes
from vllm_mpk.measure.selftest import TOLERANCE, Trial, measure_speed
from vllm_mpk.measure.specimens import SPECIMENS, TIMED
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.targets import target_of
from vllm_mpk.targets.gpus import Gpu

REPEATS = 250


def selftest() -> int:
    if not torch.cuda.is_available():
        sys.exit("vllm-mpk: selftest runs the megakernel, so it needs a GPU, and none was found.")
    started, device = time.monotonic(), torch.device("cuda", torch.cuda.current_device())
    try:
        print(*describe(Gpu.of(torch.cuda.get_device_properties(device))), sep="\n", flush=True)
    except UnsupportedError as cause:
        sys.exit(f"vllm-mpk: {cause}.")
    torch.set_num_threads(1)  # The reference's tasks are tiny, and the builds need the cores.
    has_passed = run_trials(device)
    try:
        step_ms, floor_ms, rate = measure_speed()
        share = f"{floor_ms / step_ms:.0%} of the floor at {rate / 1e12:.2f} TB/s"
        print(f"\n{TIMED.name} take {step_ms:.3f} ms at batch 1, which is {share}.")
    except (RuntimeError, UnsupportedError) as error:
        print(f"\n{TIMED.name} could not be timed: {_first_line(error)}")
    verdict = "passed" if has_passed else "FAILED"
    print(f"The self-test {verdict}, in {time.monotonic() - started:.0f} s.")
    return int(not has_passed)


def describe(gpu: Gpu) -> Iterator[str]:
    target = target_of(gpu)
    versions = [f"{x} {importlib.metadata.version(x)}" for x in ("vllm-mpk", "torch")]
    compiler = "NVRTC {}.{}".format(*nvrtc.nvrtcVersion()[1:])
    major, minor = divmod(driver.cuDriverGetVersion()[1] // 10, 100)
    yield f"- {gpu.name}: {gpu.sms} SMs, {describe_bytes(gpu.memory_bytes)}"
    stages = target.max_ring_stages(spares_scratch=True)
    yield f"- The code for {target.name}, with a ring of up to {stages} stages"
    yield f"- {', '.join(versions)}, {compiler}, a driver for CUDA {major}.{minor}"


def run_trials(device: torch.device, repeats: int = REPEATS) -> bool:
    """Prints a row for each specimen. A kernel compiles while the next reference is computed."""
    print(f"\n| Model | Result | Worst error (limit {TOLERANCE:.0%}) | Launches with other bits |")
    print("|---|---|---|---|", flush=True)
    with ThreadPoolExecutor(len(SPECIMENS)) as threads:
        trials = [(x, threads.submit(x.compile, device)) for x in map(Trial, SPECIMENS)]
    passes = [_report(trial, decoder, repeats) for trial, decoder in trials]
    return all(passes)


def _report(trial: Trial, decoder: Future[Decoder], repeats: int) -> bool:
    name = trial.specimen.name
    try:
        outcome = trial.run(decoder.result(), repeats)
    except (RuntimeError, UnsupportedError) as error:
        print(f"| {name} | FAILED: {_first_line(error)} | | |", flush=True)
        return False
    figures = f"{outcome.error:.2%} | {outcome.varying:,} of {outcome.launches:,}"
    print(f"| {name} | {'passed' if outcome.has_passed else 'FAILED'} | {figures} |", flush=True)
    return outcome.has_passed


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
