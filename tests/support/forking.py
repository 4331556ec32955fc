"""Importing this makes vLLM and SGLang fork their processes while MPK_TEST_FORK is set.

They spawn them, and each then takes ten or twenty seconds to import what its parent already has.
Forking is safe without a GPU and with one thread. Some tests still spawn, as users do.
A forked vLLM process also sleeps where it would spin, and skips torch.compile.
"""

import multiprocessing
import os
import sys
import time

VARIABLE = "MPK_TEST_FORK"
_get_context, _set_start_method = multiprocessing.get_context, multiprocessing.set_start_method


def get_context(method=None):
    # vLLM's CPU platform overwrites the variable that would choose the method.
    is_vllms = sys._getframe(1).f_globals["__name__"] == "vllm.utils.system_utils"
    return _get_context("fork" if is_vllms and os.getenv(VARIABLE) else method)


def set_start_method(method, force=False):
    is_sglangs = sys._getframe(1).f_globals["__name__"].startswith("sglang.")
    _set_start_method("fork" if is_sglangs and os.getenv(VARIABLE) else method, force)


def _spare_the_cores():
    """A forked rank would spin while it waits for a step, and compile its embedding's mask anew."""
    if os.getenv(VARIABLE) and "vllm" in sys.modules:
        os.sched_yield = lambda: time.sleep(0.001)
        sys.modules["torch"].compiler.set_stance("force_eager")


multiprocessing.get_context, multiprocessing.set_start_method = get_context, set_start_method
os.register_at_fork(after_in_child=_spare_the_cores)
