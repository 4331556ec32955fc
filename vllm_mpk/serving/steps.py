"""Which steps the megakernel takes, in any engine."""

from vllm_mpk import _C


def shape_fallback(rows: int, decode_rows: int) -> str | None:
    """Why a step of this shape runs on stock, if it does."""
    if decode_rows < rows or not decode_rows:
        return "mixed" if decode_rows else "prefill"
    return "batch_size" if rows > _C.MAX_ROWS else None
