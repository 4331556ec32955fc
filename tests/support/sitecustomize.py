"""Python imports this at the start of each command and server that the tests run.

Such a process would spend a third of its start in the garbage collector, which scans what imports
leave behind over and over. Here that heap is frozen when an engine first asks for a collection.
"""

import atexit
import gc

import forking  # noqa: F401

_collect = gc.collect


def _freeze_and_collect(*args):
    gc.collect = _collect
    gc.freeze()
    return _collect(*args)


atexit.register(gc.unfreeze)  # Triton would report what stays frozen as a leak.
gc.collect, gc.unfreeze = _freeze_and_collect, lambda: None
gc.set_threshold(50_000)
