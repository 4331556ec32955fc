"""The compiler's free choices. They change a step's time, and at most how its values round."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from vllm_mpk import _C
from vllm_mpk.ops.splits import STAGE_POSITIONS

DEEPEST_RING = 11  # no more stages fit in shared memory


def _one_of(default: int, *others: int) -> Any:
    """Stored tunings hold these values, so removing one needs a migration."""
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass(frozen=True)
class Tuning:
    """A search tries the fields in this order, so the likeliest gains come first.

    The defaults suit a step that memory bounds. `costs.untuned` adapts them to a model.
    """

    poll_pause_ns: int = _one_of(0, 100, 50, 200)  # after a poll that found its input unwritten
    lookahead_stages: int = _one_of(4, 0, 8)  # prefetched into L2 while the ring is full
    # The fewest positions in a split of attention. Each warp takes a stage, so fewer save no time.
    min_span: int = _one_of(_C.WORKER_WARPS * STAGE_POSITIONS, 128, 512)
    tile_rows: int = _one_of(8, 16, 32)  # a projection's tiles are multiples of this
    # Splitting costs a hand-over. That pays once a head's past no longer fits the ring.
    split_from: int = _one_of((DEEPEST_RING + 1) * STAGE_POSITIONS, 256, 640)
    max_splits: int = _one_of(32, 8)
    ring_stages: int = _one_of(DEEPEST_RING, 9)
    fused_norms: bool = _one_of(True, False)
    polled: bool = _one_of(True, False)  # otherwise every hand-over is counted

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if type(value) is not type(choices[0]) or value not in choices:
                raise ValueError(f"{name} is {value!r}, not one of {sorted(choices)}")

    def changes_from(self, other: "Tuning") -> dict[str, int]:
        return {name: x for name, x in asdict(self).items() if x != getattr(other, name)}

    @property
    def rounding(self) -> tuple[int, ...]:
        """Kernels that agree in this give the same bits."""
        return self.min_span, self.split_from, self.max_splits, self.fused_norms


CHOICES: dict[str, tuple[Any, ...]] = {f.name: f.metadata["choices"] for f in fields(Tuning)}
