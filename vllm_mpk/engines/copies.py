"""What the adapters share about copies of weights: room for them, and whether they are current."""

from collections.abc import Iterable

import psutil
import torch

from vllm_mpk.errors import UnsupportedError, describe_bytes

PACKING_SCRATCH_BYTES = 1 << 28  # Packing needs this much beside its copies, while it runs.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def require_room_to_pack(needed: int, spare: int, setting: str) -> None:
    """`setting` is how the user asked for packing."""
    if needed and needed > (room := max(spare - PACKING_SCRATCH_BYTES, 0)):
        raise UnsupportedError(
            f"{setting} needs {describe_bytes(needed)} for a packed copy of the weights, and "
            f"there is room for {describe_bytes(room)}"
        )


def checksums(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """Sums the bits of each row and column, so that a write in place shows."""
    sums = []
    for tensor in tensors:
        words = _as_words(torch.atleast_2d(tensor.detach().as_subclass(torch.Tensor)))
        sums += [words.sum(axis).flatten() for axis in (-1, -2)]
    return torch.cat(sums) if sums else torch.empty(0)


def _as_words(matrix: torch.Tensor) -> torch.Tensor:
    """Narrower sums would wrap, and miss that all weights were doubled or negated."""
    rows = matrix if matrix.stride(-1) == 1 else matrix.mT
    try:
        return rows.view(torch.int64)
    except RuntimeError:  # The rows are not whole words, so this takes a copy.
        return rows.view(_INTEGERS[rows.itemsize]).long()
