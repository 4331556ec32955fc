"""Python imports this at the start of each command and server that the tests run.

Such a process would spend a third of its start and most of its exit in the garbage collector, which
scans what imports leave behind. Here the collector is off until an engine first asks for it, and
that heap is then frozen.
"""

import atexit
import gc

import forking  # noqa: F401

_collect = gc.collect


def _freeze_and_collect(*args):
    gc.collect = _collect
    gc.freeze()
    gc.enable()
    return _collect(*args)


atexit.register(gc.freeze)
gc.collect, gc.unfreeze = _freeze_and_collect, lambda: None
gc.set_threshold(50_000)
gc.disable()
