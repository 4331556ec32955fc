"""Cuts operators into tasks and gives each an SM."""

from collections import defaultdict
from functools import cache, partial

from vllm_mpk.compiler.tasks import Task
from vllm_mpk.ir.graph import Node
from vllm_mpk.ops.body import Body, Operator, Tile


def place(operators: list[Operator], sms: int, row_parts: int = 1) -> list[Task]:
    """Returns the tasks in topological order, with those of an operator together.

    Every SM runs its own tasks in that order, so none can deadlock. A body that deals its rows gets
    up to `row_parts` parts of each tile.
    """

    def cut(body: Body, share: int) -> list[Tile]:
        if not body.deals_rows:
            return body.tiles(share)
        parts = min(row_parts, share)
        tiles = body.tiles(share // parts)
        return [Tile(x.begin, x.end, part, parts) for x in tiles for part in range(parts)]

    @cache  # Layers repeat the same bodies.
    def tiles_of(bodies: tuple[Body, ...]) -> list[list[Tile]]:
        return [cut(x, share) for x, share in zip(bodies, _shares(bodies, sms), strict=True)]

    tasks = []
    for wave in _waves(operators):
        tiles = tiles_of(tuple(operator.body for operator in wave))
        work = [(op, tile) for op, own in zip(wave, tiles, strict=True) for tile in own]
        tasks += [Task(operator, tile, i % sms) for i, (operator, tile) in enumerate(work)]
    return tasks


def shares_of(operators: list[Operator], sms: int) -> dict[Operator, int]:
    """Returns the number of SMs that `place` would give each operator."""
    shares = cache(partial(_shares, sms=sms))
    return {
        operator: share
        for wave in _waves(operators)
        for operator, share in zip(wave, shares(tuple(x.body for x in wave)), strict=True)
    }


def _waves(operators: list[Operator]) -> list[list[Operator]]:
    """Operators at the same depth do not depend on each other, and run side by side.

    An operator that takes all SMs follows the others of its depth, so their work hides its wait.
    """
    depths: dict[Node, int] = {}
    waves: defaultdict[tuple[int, int], list[Operator]] = defaultdict(list)
    shallowest = past_all = 0
    for index, operator in enumerate(operators, 1):
        after_inputs = max([shallowest, *(depths[node] + 1 for node in operator.inputs)])
        depth = past_all if operator.body.follows_all else after_inputs
        depths.update(dict.fromkeys(operator.outputs, depth - operator.body.runs_beside_readers))
        past_all = max(past_all, depth + 1)
        if operator.body.precedes_rest:
            shallowest = depth + 1
        waves[depth, operator.body.takes_all_sms and index].append(operator)
    return [waves[key] for key in sorted(waves)]


def _shares(bodies: tuple[Body, ...], sms: int) -> list[int]:
    """Each body gets one SM, and the rest go one by one to whichever would finish last."""
    costs = [body.cost() or 1 for body in bodies]
    shares = [1] * len(bodies)
    for _ in range(sms - len(bodies)):
        shares[max(range(len(bodies)), key=lambda i: costs[i] / shares[i])] += 1
    return shares
