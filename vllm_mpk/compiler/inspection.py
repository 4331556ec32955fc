"""Reads operators' names and tasks' places back out of a program, for people to look at."""

import numpy as np
from numpy.typing import NDArray

from vllm_mpk import _C
from vllm_mpk.compiler.program import Program
from vllm_mpk.ops.body import Body
from vllm_mpk.ops.experts import Experts


def task_sms(program: Program) -> NDArray[np.int64]:
    """Return the SM whose queue holds each task."""
    return np.repeat(np.arange(program.count("sms")), np.diff(program.sections.queue_starts))


def operator_bodies(program: Program) -> list[Body]:
    variants = dict(program.sections.tasks[["op", "body"]].tolist())
    return [program.variants[variants[op]].body for op in range(program.count("operators"))]


def operator_names(program: Program) -> list[str]:
    """A projection is named for the modules of its weights, so all layers share the name."""
    names = []
    for body, operator in zip(operator_bodies(program), program.sections.operators, strict=True):
        if isinstance(body, Experts):
            names.append("experts' gate + up" if body.gated else "experts' down")
            continue
        externals = dict(zip(body.operands, operator["operands"]["external"], strict=False))
        modules = [
            program.externals[externals[slot]].split(".")[-2:][0]
            for slot in ("weight", "up_weight")
            if externals.get(slot, _C.NONE) != _C.NONE
        ]
        names.append(" + ".join(dict.fromkeys(modules)) or body.stem())
    return names
