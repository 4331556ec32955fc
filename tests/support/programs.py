"""Edits of encoded programs."""

import dataclasses

import numpy as np

from vllm_mpk import _C
from vllm_mpk.compiler.sections import Sections


def edited(program, edit):
    sections = Sections(*(section.copy() for section in program.sections))
    edit(sections)
    return dataclasses.replace(program, code=sections.to_bytes())


def kinds_of(program, tasks):
    return np.array([type(variant.body).__name__ for variant in program.variants])[tasks["body"]]


def without_wait(program, index):
    def edit(sections):
        sections.tasks["wait_event"][index], sections.tasks["wait_count"][index] = _C.NONE, 0

    return edited(program, edit)
