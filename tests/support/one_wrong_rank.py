"""A worker extension. Importing it gives rank 1's start-up check a wrong reference."""

from vllm.distributed import get_tensor_model_parallel_rank

from vllm_mpk.serving import supervisor

self_check = supervisor.self_check
supervisor.self_check = lambda *args: self_check(
    *args[:-1], -args[-1] if get_tensor_model_parallel_rank() else args[-1]
)


class Extension:
    pass
