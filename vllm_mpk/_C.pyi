import numpy as np

HEADER: np.dtype[np.void]
BUFFER: np.dtype[np.void]
OPERAND: np.dtype[np.void]
TASK: np.dtype[np.void]
BINDING: np.dtype[np.void]
FAULT: np.dtype[np.void]
SPAN: np.dtype[np.void]
LAUNCH: np.dtype[np.void]
WIDE_LAUNCH: np.dtype[np.void]

MAGIC: int
NONE: int
MAX_ROWS: int
MAX_WIDE_ROWS: int
TENSOR_MAP_BYTES: int
MAX_BURST: int
MAX_STOPS: int
MAX_RANKS: int
MAX_ADAPTED_ROWS: int
NO_ADAPTER: int
SENTINEL: int
COUNTER_STRIDE: int
TICK_NANOSECONDS: int
WORKER_WARPS: int
BLOCK_THREADS: int
EVENT_WAIT: int
QUEUE_WAIT: int
RING_WAIT: int
PEER_WAIT: int
WAIT_KINDS: int

def verify(code: bytes) -> None: ...
