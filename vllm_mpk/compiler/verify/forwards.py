"""Checks how a program is cut into forward passes. Only a round of speculation has several.

hazards.py shows that a boundary starts after all of its pass. With that, each task finds its own
pass's rows, and the KV that earlier passes wrote.
"""

from collections import Counter

from vllm_mpk import _C
from vllm_mpk.compiler.sections import Sections
from vllm_mpk.compiler.verify.accesses import Access, require
from vllm_mpk.ops.attention import Attention


def check_forwards(sections: Sections, accesses: list[Access]) -> list[int]:
    """Returns each operator's forward pass."""
    boundaries = {access.op for access in accesses if access.body.ends_forward}
    forwards = [sum(x < op for x in boundaries) for op in range(len(sections.operators))]

    passed: Counter[int] = Counter()  # Each SM's queue has had so many boundaries.
    for access in accesses:
        is_in_place = passed[access.sm] == forwards[access.op]
        require(is_in_place, f"race: task {access.task} would find another forward pass's rows")
        passed[access.sm] += access.body.ends_forward
    sms = range(int(sections.header["sms"][0]))
    require(all(passed[sm] == len(boundaries) for sm in sms), "an SM lacks a boundary")

    # With each tile's outputs written once, this and the next check show that an iteration advances
    # each element of state once.
    is_once = not any(forwards[access.op] for access in accesses if access.body.keeps_state)
    require(is_once, "a drafter's forward pass would advance recurrent state")

    # Attention takes the step's own positions from the activations, and only those are appended.
    readers = {x.op for x in accesses if isinstance(x.body, Attention) and not x.body.appends}
    slots = sections.operators["operands"][["external", "size"]].tolist()
    caches = [
        (forward, external)
        for op, (forward, operands) in enumerate(zip(forwards, slots, strict=True))
        for external, size in operands
        if external != _C.NONE and size == _C.NONE and op not in readers
    ]
    require(len(set(caches)) == len(caches), "race: two operators share a KV cache or a state")
    return forwards
