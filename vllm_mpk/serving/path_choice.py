"""Which path a step takes, and how many tokens it decodes: one pure function."""

import math
from dataclasses import dataclass

from vllm_mpk import _C
from vllm_mpk.engines.vllm.settings import Settings
from vllm_mpk.serving.steps import shape_fallback

# A burst lasts this many times the host's step. Async scheduling overlaps the two, so it needs
# only a margin for jitter. Without it the host's time can only be diluted, here to a fifth.
OVERLAPPED_MARGIN = 1.5
SERIAL_MARGIN = 4.0
REASONS = {  # why a step runs on stock; the worker gives the last two
    "prefill": "it has only prompt tokens",
    "mixed": "it has prompt tokens beside decoding requests",
    "batch_size": f"it has more than {_C.MAX_ROWS} requests",
    "lora": "it has a request with a LoRA adapter",
    "kv_connector": "the KV connector works layer by layer, so this is every step",
    "trial": "it is used to time stock",
    "slower": "stock was timed as faster for its batch and context",
    "disabled": "the switch is off",
    "unsupported": "--mpk-fallback put the server on stock",
}


@dataclass(frozen=True)
class Batch:
    rows: int
    decode_rows: int  # rows past their prompt that take one token
    longest: int  # with this step's tokens
    positions: int  # likewise, of all rows together
    has_lora: bool = False
    has_layerwise_connector: bool = False
    is_samplable: bool = True  # every setting on every row is known to be safe
    could_admit: bool = False  # a waiting request would start sooner after a short step
    room: int = _C.MAX_BURST  # the longest burst that free KV blocks allow


@dataclass(frozen=True)
class Report:
    """What the worker sends back with each step's output."""

    enabled: bool = False  # the switch
    can_sample: bool = False  # the engine's sampler is the ordinary one
    is_reference: bool = False  # its timings mean nothing
    token_seconds: float | None = None
    host_seconds: float = 0.0


@dataclass(frozen=True)
class Times:
    """Seconds a token on steps like this one: as timed, or else the least that they can take."""

    megakernel: float = 0.0
    stock: float = 0.0
    is_racing: bool = False  # the megakernel is timed here, and stock is yet to be


@dataclass(frozen=True)
class Route:
    batch: Batch
    fallback: str | None = None  # why the step runs on stock; None for the megakernel
    burst: int = 0  # tokens that the kernel samples a row; 0 leaves one to the engine's sampler

    @property
    def had_choice(self) -> bool:
        """Whether both paths could run the step."""
        return self.fallback in (None, "trial", "slower")


def choose_route(
    batch: Batch, report: Report, times: Times, settings: Settings, overlapped: bool
) -> Route:
    max_burst = settings.max_burst
    may_lose = times.megakernel > times.stock and not (settings.force or report.is_reference)
    reasons = {
        "lora": batch.has_lora,
        "kv_connector": batch.has_layerwise_connector,
        "trial": may_lose and times.is_racing,
        "slower": may_lose,
    }
    other = next((reason for reason, holds in reasons.items() if holds), None)
    if reason := shape_fallback(batch.rows, batch.decode_rows) or other:
        return Route(batch, reason)
    if not (report.enabled and report.can_sample and batch.is_samplable):
        return Route(batch)
    if batch.could_admit:
        wanted = 1
    elif report.is_reference and max_burst:
        wanted = max_burst
    elif report.token_seconds:
        margin = OVERLAPPED_MARGIN if overlapped else SERIAL_MARGIN
        wanted = math.ceil(margin * report.host_seconds / report.token_seconds)
    else:
        wanted = 1
    return Route(batch, burst=max(1, min(wanted, batch.room, max_burst or _C.MAX_BURST)))
