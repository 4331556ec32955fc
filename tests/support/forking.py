"""Importing this makes vLLM and SGLang fork their processes while MPK_TEST_FORK is set.

They spawn them, and each then takes ten or twenty seconds to import what its parent already has.
Forking is safe without a GPU and with one thread. Some tests still spawn, as users do.
"""

import multiprocessing
import os
import sys

VARIABLE = "MPK_TEST_FORK"
_get_context, _set_start_method = multiprocessing.get_context, multiprocessing.set_start_method


def get_context(method=None):
    # vLLM's CPU platform overwrites the variable that would choose the method.
    is_vllms = sys._getframe(1).f_globals["__name__"] == "vllm.utils.system_utils"
    return _get_context("fork" if is_vllms and os.getenv(VARIABLE) else method)


def set_start_method(method, force=False):
    is_sglangs = sys._getframe(1).f_globals["__name__"].startswith("sglang.")
    _set_start_method("fork" if is_sglangs and os.getenv(VARIABLE) else method, force)


multiprocessing.get_context, multiprocessing.set_start_method = get_context, set_start_method
