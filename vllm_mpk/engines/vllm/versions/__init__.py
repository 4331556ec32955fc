"""All that differs between the tested vLLM releases. Importing it does not import vLLM."""

import functools
from importlib.metadata import version

from vllm_mpk.engines.vllm.versions.v0_26 import Release026
from vllm_mpk.engines.vllm.versions.v0_35 import Release

TESTED: dict[str, Release] = {"0.26.0": Release026(), "0.35.0": Release(), "0.36.0": Release()}


@functools.cache
def release() -> Release:
    """The installed one. An untested one gets the newest, to find out that it is declined."""
    return TESTED.get(version("vllm").partition("+")[0], Release())
