"""Which path a step takes: one pure function."""

from dataclasses import dataclass

from vllm_mpk import _C


@dataclass(frozen=True)
class Batch:
    rows: int
    decode_rows: int  # rows past their prompt that take one token
    longest: int  # with this step's tokens
    has_lora: bool
    has_layerwise_connector: bool


@dataclass(frozen=True)
class Route:
    """The scheduler's choice. It travels with the step, and the worker obeys it."""

    batch: Batch
    fallback: str | None  # why the step runs on stock; None for the megakernel


def choose_route(batch: Batch) -> Route:
    reasons = {
        "prefill": batch.decode_rows == 0,
        "mixed": batch.decode_rows < batch.rows,
        "batch_size": batch.rows > _C.MAX_ROWS,
        "lora": batch.has_lora,
        "kv_connector": batch.has_layerwise_connector,
    }
    return Route(batch, next((reason for reason, holds in reasons.items() if holds), None))
