"""Importing this makes vLLM fork its engines and workers while MPK_TEST_FORK is set.

On a CPU, vLLM spawns them so that it can bind their threads, and each then takes ten seconds to
import what its parent already has. The tests use one thread. Some still spawn, as users do.
"""

import multiprocessing
import os
import sys

VARIABLE = "MPK_TEST_FORK"
_get_context = multiprocessing.get_context


def get_context(method=None):
    # vLLM's CPU platform overwrites the variable that would choose the method.
    is_vllms = sys._getframe(1).f_globals["__name__"] == "vllm.utils.system_utils"
    return _get_context("fork" if is_vllms and os.getenv(VARIABLE) else method)


multiprocessing.get_context = get_context
