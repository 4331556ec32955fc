"""A compact sweep shows, in a comparison's own engines, that routing loses at no shape of step."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np
from results import Row, counters_of, record, share_of_tokens

from harness.remote import ARMS, MEGAKERNEL, Remote, alternating
from harness.tables import show
from vllm_mpk.measure.case import Case

# Long contexts come first, so that most of a prompt is already in the prefix cache. Some batches
# lie just past a size that the kernels pad to, where the megakernel is at its worst.
GRID = "1x16384 8x4096 24x2048 16x1024 64x1024 128x512 100x512 68x512 36x512 17x128"
CACHED_TOKENS, NEW_TOKENS = (256, 2048), (8, 32, 64, 128, 256)  # These are a chat's turns.
ROUNDS = 40


class Shapes:
    def __init__(self, args: Namespace) -> None:
        self.cases = [*map(Case.parse, GRID.split())] if args.sweep == [] else args.sweep or []
        self.tokens, self._has_turns = args.sweep_tokens, args.turns
        if (self.cases or self._has_turns) and args.force:
            raise SystemExit("--sweep and --turns test routing, which --force turns off.")
        self._rows: dict[str, dict[Any, Row]] = defaultdict(lambda: defaultdict(dict))
        self._timed: set[str] = set()
        self._counters: dict[str, int] = {}

    @staticmethod
    def add_flags(parser: ArgumentParser) -> None:
        parser.add_argument(
            "--sweep",
            nargs="*",
            type=Case.parse,
            metavar="ROWSxTOKENS",
            help=f"also time these cases briefly; default: {GRID}",
        )
        parser.add_argument("--sweep-tokens", type=int, default=128, help="default: %(default)s")
        parser.add_argument(
            "--turns", action="store_true", help="also time short prompts after a prefix hit"
        )

    def time(self, arms: dict[str, Remote], repeats: int, model: str, variant: str) -> None:
        """Time one arm, or both alternately. Once both have been timed, the runs are recorded."""
        self._time_cases(arms, repeats)
        if self._has_turns:
            self._time_turns(arms)
        if MEGAKERNEL in arms:
            self._counters = counters_of(arms[MEGAKERNEL]("status"))
        self._timed |= arms.keys()
        if len(self._timed) == len(ARMS):
            for benchmark, rows in self._rows.items():
                show(record(benchmark, model, [*rows.values()], self._counters, variant))

    def _time_cases(self, arms: dict[str, Remote], repeats: int) -> None:
        plugin = arms.get(MEGAKERNEL)
        for case in self.cases:
            row, before = self._rows["sweep"][case], plugin("status") if plugin else {}
            call = "ms_per_token", case, "greedy", self.tokens
            times = zip(arms, alternating([*arms.values()], repeats, *call), strict=True)
            row |= {"case": str(case), **{f"{name}_ms": ms for name, ms in times}}
            if plugin:
                row["megakernel_share"] = share_of_tokens(before, plugin("status"))
            print(row, flush=True)

    def _time_turns(self, arms: dict[str, Remote]) -> None:
        """A turn is mostly the host's work, which has slow spells. So each round has every turn,
        the arms alternate in going first, and the lower quartile is compared."""
        turns, rows = [*product(CACHED_TOKENS, NEW_TOKENS)], self._rows["turns"]
        for arm in arms.values():
            arm("turn_ms", max(CACHED_TOKENS), 1)  # This fills the prefix cache.
        times = defaultdict(list)
        for index, turn in product(range(ROUNDS), turns):
            for name in sorted(arms, reverse=index % 2 == 1):
                times[turn, name].append(arms[name]("turn_ms", *turn))
        for turn in turns:
            rows[turn] |= dict(zip(("cached", "new"), turn, strict=True))
            for name in arms:
                quartile, median = np.quantile(times[turn, name], [0.25, 0.5]).tolist()
                rows[turn] |= {f"{name}_ms": quartile, f"{name}_median_ms": median}
            if plugin := arms.get(MEGAKERNEL):
                before = plugin("status")["prompt_tokens"]
                plugin("turn_ms", *turn)
                taken = plugin("status")["prompt_tokens"] - before
                rows[turn]["megakernel_share"] = taken / rows[turn]["new"]
            print(rows[turn], flush=True)
