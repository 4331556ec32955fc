"""A worker extension. Importing it gives rank 1's start-up check a wrong reference."""

from vllm.distributed import get_tensor_model_parallel_rank

from vllm_mpk.serving import supervisor

run_check = supervisor.run_check
supervisor.run_check = lambda *args, **options: run_check(
    *args[:-1], -args[-1] if get_tensor_model_parallel_rank() else args[-1], **options
)


class Extension:
    pass
