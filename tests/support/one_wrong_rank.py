"""A worker extension. Importing it gives rank 1's start-up check a wrong reference."""

from vllm.distributed import get_tensor_model_parallel_rank

from vllm_mpk.serving.start_up import checking

run_check = checking.run_check


def run_wrong_check(decoder, caches, inputs, stock, *rest):
    sign = -1 if get_tensor_model_parallel_rank() else 1
    return run_check(decoder, caches, inputs, {name: sign * x for name, x in stock.items()}, *rest)


checking.run_check = run_wrong_check


class Extension:
    pass
