"""Keeps the garbage collector away from the million objects that imports leave behind.

vLLM collects ten times in an engine's life, and each full scan takes half a second. So importing
this module takes freezing out of vLLM's hands: imports stay frozen, and engines never are.
"""

import atexit
import gc
from contextlib import contextmanager

_freeze = gc.freeze
_engines = []

atexit.register(gc.unfreeze)  # Triton would report what stays frozen as a leak.
gc.freeze = gc.unfreeze = lambda: None
gc.set_threshold(50_000)


def freeze():
    gc.collect()
    _freeze()


@contextmanager
def collected():
    """Collects what the block leaves behind. What is older is frozen, unless an engine runs."""
    if not _engines:
        freeze()
    _engines.append(None)
    try:
        yield
    finally:
        _engines.pop()
        gc.collect()
