"""Decode in one persistent CUDA kernel, compiled from the model that vLLM has loaded."""

from vllm_mpk.engines.vllm.settings import engine_args
from vllm_mpk.errors import UnsupportedError

__all__ = ["UnsupportedError", "engine_args"]
