"""A worker extension. Importing it lets all of an engine's workers use one GPU, by time slices."""

import os

from vllm.config import ParallelConfig

os.environ.update(
    NCCL_HOSTID=str(os.getpid()),  # NCCL refuses two ranks of one host on one GPU
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    VLLM_ALLREDUCE_USE_SYMM_MEM="0",
)
ParallelConfig.get_local_gpu_index = lambda config, local_rank: 0


class Extension:
    pass
