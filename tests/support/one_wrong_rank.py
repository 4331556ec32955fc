"""A worker extension. Importing it gives rank 1's start-up check a wrong reference."""

from vllm.distributed import get_tensor_model_parallel_rank

from vllm_mpk.serving import supervisor

run_check = supervisor.run_check


def run_wrong_check(*args, **options):
    sign = -1 if get_tensor_model_parallel_rank() else 1
    return run_check(*args[:-1], {name: sign * x for name, x in args[-1].items()}, **options)


supervisor.run_check = run_wrong_check


class Extension:
    pass
