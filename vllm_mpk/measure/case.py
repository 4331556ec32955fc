"""A case is a batch to time. The command line parses it before it imports torch."""

import re
from argparse import ArgumentTypeError
from typing import NamedTuple

_GROUP = re.compile(r"([1-9][0-9]*)x([1-9][0-9]*)")


class Case(NamedTuple):
    groups: tuple[tuple[int, int], ...]  # Each is a count of requests, and their context length.

    @staticmethod
    def parse(text: str) -> "Case":
        groups = [_GROUP.fullmatch(part) for part in text.split("+")]
        if not all(groups):
            raise ArgumentTypeError(f"{text!r} is not ROWSxTOKENS, such as 8x4096 or 1x8192+7x39")
        return Case(tuple((int(group[1]), int(group[2])) for group in groups if group))

    @property
    def rows(self) -> int:
        return sum(rows for rows, _ in self.groups)

    @property
    def longest(self) -> int:
        return max(context for _, context in self.groups)

    @property
    def contexts(self) -> list[int]:
        return [context for rows, context in self.groups for _ in range(rows)]

    def __str__(self) -> str:
        return " + ".join(f"{rows} x {context}" for rows, context in self.groups)
