"""Cuts operators into tasks and gives each an SM."""

from collections import defaultdict

from vllm_mpk.compiler.tasks import Operator, Task
from vllm_mpk.ir.graph import Node


def place(operators: list[Operator], sms: int) -> list[Task]:
    """Tasks come producers first. Every SM runs its own in that order, so none can deadlock."""
    tasks = []
    for wave in _waves(operators):
        pieces = [
            (operator, tile)
            for operator, share in zip(wave, _shares(wave, sms), strict=True)
            for tile in operator.body.tiles(share)
        ]
        tasks += [Task(operator, tile, i % sms) for i, (operator, tile) in enumerate(pieces)]
    return tasks


def _waves(operators: list[Operator]) -> list[list[Operator]]:
    """Operators at the same depth do not depend on each other, and run side by side.

    One that takes all SMs follows the others, which so fill its wait.
    """
    depths: dict[Node, int] = {}
    waves = defaultdict(list)
    for index, operator in enumerate(operators, 1):
        before = depths if operator.body.follows_all else operator.inputs
        depth = max((depths[node] + 1 for node in before), default=0)
        depths.update(dict.fromkeys(operator.outputs, depth))
        waves[depth, operator.body.takes_all_sms and index].append(operator)
    return [waves[key] for key in sorted(waves)]


def _shares(wave: list[Operator], sms: int) -> list[int]:
    """One SM each, and the rest one by one to whichever operator would finish last."""
    costs = [operator.body.cost() or 1 for operator in wave]
    shares = [1] * len(wave)
    for _ in range(sms - len(wave)):
        shares[max(range(len(wave)), key=lambda i: costs[i] / shares[i])] += 1
    return shares
