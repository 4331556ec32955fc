"""The process that the tests run in, their tiers, and how they are spread over workers."""

import gc
import logging
import os
import sys
from contextlib import nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import forking
import heap
import psutil
import pytest
from causes import causes_in

TESTS = Path(__file__).parent
ENGINE_FOLDERS = {TESTS / "vllm", TESTS / "sglang"}
WORKERS = 2
EMULATOR = "cpu:0"  # To torch this device is the CPU, but `make_model` gives it a GPU's dtype.

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The servers cover separate processes.
os.environ["OMP_NUM_THREADS"] = "1"  # The models are small, and each core has its own worker.
os.environ.setdefault("MPK_CACHE_DIR", str(TESTS.parent / ".kernel_cache"))
# Without bytecode, each process that a test starts would compile torch and vLLM anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_addoption(parser):
    parser.addoption(
        "--emulate", action="store_true", help="run the tests that take `device` on the emulator"
    )
    parser.addoption(
        "--after", type=int, metavar="PID", help="collect, but stay off the GPU until this ends"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """A run that names no tests gets the fast tier, unless -m names another, on two workers."""
    option = config.option
    names_tests = config.args_source == config.ArgsSource.ARGS or option.keyword
    if not (names_tests or option.emulate):
        option.markexpr = option.markexpr or "not slow"
    if hasattr(config, "workerinput"):
        option.loadgroup = True
    elif config.pluginmanager.hasplugin("xdist"):
        if option.numprocesses is None and not (names_tests or option.usepdb):
            option.numprocesses = WORKERS
        if option.numprocesses:
            option.dist = "loadgroup"


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """vLLM, Triton and CUDA read their variables once, so those are set before any test module
    is imported. The process that only hands tests to workers imports none of them."""
    if session.config.pluginmanager.hasplugin("dsession"):
        return (yield)
    import torch

    from vllm_mpk.engines.vllm.environment import use_cpu

    if not torch.cuda.device_count():
        os.environ[forking.VARIABLE] = "1"
        if find_spec("vllm"):
            use_cpu()
    from harness.side_by_side import context_for_ranks

    with context_for_ranks():
        if torch.cuda.device_count() and hasattr(session.config, "workerinput"):
            from cubins import take_turns_to_build

            take_turns_to_build()
            skip_tritons_autotuning()
        collected = yield
        if pid := session.config.option.after:
            import_module("vllm.entrypoints.llm")  # This is the slowest import that is left.
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).wait()
    heap.freeze()
    return collected


def skip_tritons_autotuning():
    """Stock would compile about 90 kernels for each shape of a gated delta net, and keep six."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, arguments: prune(self, arguments)[:1]


def pytest_itemcollected(item):
    if item.path.parent in ENGINE_FOLDERS:
        item.add_marker("engine")
    if item.config.pluginmanager.hasplugin("xdist") and (group := shared_fixtures_of(item)):
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Workers start with the slow tests, so that none is left with several at the end.

    Kernels that trap come last. While the driver recovers from one, it can hold up every other
    process on the GPU for most of a minute.
    """
    import torch

    def turn(item):
        traps = torch.cuda.device_count() > 0 and bool(item.get_closest_marker("traps"))
        return traps, not item.get_closest_marker("slow")

    def is_wanted(item):
        is_emulated = hasattr(item, "callspec") and item.callspec.params.get("device") == EMULATOR
        if config.option.emulate:
            return is_emulated and not item.get_closest_marker("never_emulated")
        return not is_emulated or item.get_closest_marker("emulated")

    items[:] = filter(is_wanted, items)
    if hasattr(config, "workerinput"):
        items.sort(key=turn)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A failure shows the errors of other processes too, even if captured output is not shown."""
    report = yield
    if report.failed and hasattr(report.longrepr, "addsection"):
        for cause in causes_in(f"{report.capstdout}\n{report.capstderr}"):
            report.longrepr.addsection("An error in the test's output", cause)
    return report


def shared_fixtures_of(item):
    """Names the fixtures of a module or class that the test shares, so that they start once."""
    fixtures = item._fixtureinfo.name2fixturedefs
    scopes = {name: definitions[-1].scope for name, definitions in fixtures.items()}
    shared = [name for name, scope in scopes.items() if scope in ("module", "class")]
    group = [item.path.parent.name, item.path.stem]
    if "module" not in scopes.values():
        if not (shared and item.cls):
            return None
        group.append(item.cls.__name__)
    choices = item.callspec.indices if hasattr(item, "callspec") else {}
    return ".".join([*group, *(str(choices[name]) for name in shared if name in choices)])


def pytest_runtest_setup(item):
    import torch

    from vllm_mpk.targets import target_of

    if item.get_closest_marker("wide") and not (target := target_of(None)).has_wgmma:
        pytest.skip(f"wide steps need wgmma, which {target.name} lacks")
    has_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    if item.get_closest_marker("gpu") and not has_hopper:
        pytest.skip("needs an sm_90 GPU")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    import torch

    if torch.cuda.is_initialized():  # Other workers share the GPU, and engines check what is free.
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.cpu),
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param(EMULATOR, marks=[pytest.mark.cpu, pytest.mark.slow], id="emulator"),
    ]
)
def device(request):
    """Runs a test on the reference executor in float32, and on the megakernel in bf16.

    It also runs on the emulator in bf16, under --emulate or if it is marked `emulated`.
    """
    from emulator import emulating

    with emulating() if request.param == EMULATOR else nullcontext():
        yield request.param


@pytest.fixture(autouse=True)
def vllms_logging_level():
    """A command that runs in the tests' own process quietens vLLM, which later tests must hear."""
    variable, logger = "VLLM_LOGGING_LEVEL", logging.getLogger("vllm")
    was_set, level = variable in os.environ, logger.level
    yield
    if not was_set and os.environ.pop(variable, None):
        logger.setLevel(level or logging.INFO)


@pytest.fixture
def caplog_vllm(caplog, monkeypatch):
    """vLLM's loggers do not propagate, and an engine's start may configure them anew."""
    call_handlers = logging.Logger.callHandlers

    def capture_too(logger, record):
        if record.name.startswith("vllm."):
            caplog.handler.handle(record)
        call_handlers(logger, record)

    monkeypatch.setattr(logging.Logger, "callHandlers", capture_too)
    return caplog
