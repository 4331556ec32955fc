"""Decode in one persistent CUDA kernel, compiled from the model that is loaded."""

from vllm_mpk.engines.pytorch import compile
from vllm_mpk.engines.vllm.settings import engine_args
from vllm_mpk.errors import UnsupportedError

__all__ = ["UnsupportedError", "compile", "engine_args"]
