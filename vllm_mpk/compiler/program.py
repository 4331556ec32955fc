"""A verified program, which is the only kind that an executor takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from vllm_mpk import _C
from vllm_mpk.compiler.sections import Result, Sections, Variant
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.compiler.verify.accesses import decode, require
from vllm_mpk.compiler.verify.exchanges import Exchange, check_exchanges, find_exchanges
from vllm_mpk.compiler.verify.forwards import check_forwards
from vllm_mpk.compiler.verify.hazards import check_hazards
from vllm_mpk.ir.graph import Rank
from vllm_mpk.targets.target import Target


@dataclass(frozen=True)
class Program:
    """The constructor runs the verifiers, so no program exists that could deadlock or race.

    The programs of several ranks must also pass `check_together`.
    """

    code: bytes
    variants: tuple[Variant, ...]  # A task's `body` indexes this.
    externals: tuple[str, ...]  # An operand's `external` indexes this.
    logits: Result
    hidden: Result
    residual: Result
    named: Mapping[str, Result]
    max_rows: int
    is_wide: bool  # It is for steps of many rows (see passes/widening.py).
    max_queries: int
    drafts: int
    prefills: bool
    dtype: torch.dtype
    tuning: Tuning
    target: Target
    rank: Rank
    exchanges: list[Exchange] = field(init=False)  # `check_together` compares these.
    forwards: list[int] = field(init=False)  # Each operator is in this forward pass.

    def __post_init__(self) -> None:
        _C.verify(self.code)
        accesses = decode(self.sections, self.variants)
        object.__setattr__(self, "forwards", check_forwards(self.sections, accesses))
        check_hazards(self.sections, accesses, self.results)
        object.__setattr__(self, "exchanges", find_exchanges(self.sections, accesses))

    def __getstate__(self) -> dict[str, object]:
        """The sections are views of the code, so a pickle leaves them out."""
        return {name: value for name, value in vars(self).items() if name != "sections"}

    @cached_property
    def sections(self) -> Sections:
        return Sections.from_bytes(self.code)

    @property
    def results(self) -> tuple[Result, ...]:
        return self.logits, self.hidden, self.residual, *self.named.values()

    @property
    def size(self) -> dict[str, int]:
        return {name: self.count(name) for name in ("operators", "tasks", "events", "sms")}

    def count(self, name: str) -> int:
        """Returns a field of the header."""
        return int(self.sections.header[0][name])


def check_together(programs: Sequence[Program]) -> None:
    """Takes every rank's program, in rank order. Raises ValueError, naming the first flaw."""
    ranks = [(program.rank.index, program.rank.count) for program in programs]
    require(ranks == [(i, len(ranks)) for i in range(len(ranks))], "a rank is missing or repeated")
    # Replicated operators, such as a router, must give the same bits on every rank.
    roundings = {(program.dtype, program.tuning.rounding) for program in programs}
    require(len(roundings) == 1, "the ranks' dtypes or tunings differ")
    check_exchanges([program.exchanges for program in programs])
