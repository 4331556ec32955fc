"""A compact sweep shows, in a comparison's own engines, that routing loses at no shape of step."""

from argparse import ArgumentParser, Namespace
from collections import defaultdict
from itertools import product
from typing import Any

from results import Row, counters_of, record, share_of_tokens

from harness.remote import ARMS, MEGAKERNEL, Remote, alternating
from harness.tables import show
from vllm_mpk.measure.case import Case

# Long contexts come first, so that most of a prompt is already in the prefix cache. Some batches
# lie just past a size that the kernels pad to, where the megakernel is at its worst.
GRID = "1x16384 8x4096 24x2048 16x1024 64x1024 128x512 100x512 68x512 36x512 17x128"
CACHED_TOKENS, NEW_TOKENS = (256, 2048), (8, 32, 64, 128, 256)  # These are a chat's turns.
TURNS = 11


class Shapes:
    def __init__(self, cases: list[Case], tokens: int) -> None:
        self.cases, self.tokens = cases, tokens
        self._rows: dict[str, dict[Any, Row]] = {x: defaultdict(dict) for x in ("sweep", "turns")}
        self._timed: set[str] = set()
        self._counters: dict[str, int] = {}

    @staticmethod
    def add_flags(parser: ArgumentParser) -> None:
        parser.add_argument(
            "--sweep",
            nargs="*",
            type=Case.parse,
            metavar="ROWSxTOKENS",
            help=f"also time these briefly, and short prompts after a prefix hit; default: {GRID}",
        )
        parser.add_argument("--sweep-tokens", type=int, default=128, help="default: %(default)s")

    @staticmethod
    def of(args: Namespace) -> "Shapes | None":
        if args.sweep is None:
            return None
        if args.force:
            raise SystemExit("--sweep is a test of routing, which --force turns off.")
        return Shapes(args.sweep or [*map(Case.parse, GRID.split())], args.sweep_tokens)

    def time(self, arms: dict[str, Remote], repeats: int, model: str, variant: str) -> None:
        """Time one arm, or both alternately. Once both have been timed, the runs are recorded."""
        for case in self.cases:
            row = self._rows["sweep"][case]
            row["case"] = str(case)
            if work := _time(row, arms, repeats, "ms_per_token", case, "greedy", self.tokens):
                row["megakernel_share"] = share_of_tokens(*work)
            print(row, flush=True)
        for cached, new in product(CACHED_TOKENS, NEW_TOKENS):
            row = self._rows["turns"][cached, new]
            row |= {"cached": cached, "new": new}
            for arm in arms.values():
                arm("turn_ms", cached, new)  # This one fills the prefix cache.
            if work := _time(row, arms, TURNS, "turn_ms", cached, new):
                before, after = (status["prompt_tokens"] for status in work)
                row["megakernel_share"] = (after - before) / (TURNS * new)
                self._counters = counters_of(work[1])
            print(row, flush=True)
        self._timed |= arms.keys()
        if len(self._timed) == len(ARMS):
            for benchmark, rows in self._rows.items():
                show(record(benchmark, model, [*rows.values()], self._counters, variant))


def _time(row: Row, arms: dict[str, Remote], repeats: int, *call: Any) -> list[dict[str, Any]]:
    """Adds the times to the row. Returns the plugin's status before and after, if it was timed."""
    plugin = arms.get(MEGAKERNEL)
    before = plugin("status") if plugin else {}
    times = alternating([*arms.values()], repeats, *call)
    row |= {f"{name}_ms": ms for name, ms in zip(arms, times, strict=True)}
    return [before, plugin("status")] if plugin else []
