"""A worker extension. Importing it lets all of an engine's workers use one GPU, by time slices."""

import os

from vllm.config import ParallelConfig
from vllm.distributed import set_custom_all_reduce
from vllm.v1.worker import gpu_worker

os.environ.update(
    NCCL_HOSTID=str(os.getpid()),  # NCCL refuses two ranks of one host on one GPU
    NCCL_SOCKET_IFNAME="lo",
    NCCL_IB_DISABLE="1",
    VLLM_ALLREDUCE_USE_SYMM_MEM="0",
)
ParallelConfig.get_local_gpu_index = lambda config, local_rank: 0
# Stock must use NCCL here. The flag for that would make the megakernel decline.
gpu_worker.set_custom_all_reduce = lambda enable: set_custom_all_reduce(False)


class Extension:
    pass
