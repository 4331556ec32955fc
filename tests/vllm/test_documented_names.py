"""The docs' flags, reasons and metrics against those that a server has."""

import logging
import re
from pathlib import Path

import pytest
import torch
from prometheus_client import generate_latest

from vllm_mpk.serving.metrics import Metrics
from vllm_mpk.serving.path_choice import REASONS, SAMPLER_REASONS
from vllm_mpk.serving.supervisor import Supervisor

pytestmark = pytest.mark.cpu
DOCS = Path(__file__).parents[2] / "docs"


def first_column(page, heading):
    """Returns the names that start the rows of the first table under this heading."""
    section = (DOCS / page).read_text().partition(f"# {heading}\n")[2]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    return set(re.findall(r"`([\w:-]+)", " ".join(x.split("|")[1] for x in table.splitlines())))


def test_each_flag_is_listed_in_the_form_that_changes_the_default():
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_mpk.engines.vllm.flags import add_serve_flags
    from vllm_mpk.engines.vllm.settings import Settings

    def flag(name):
        prefix = "--no-mpk-" if getattr(Settings(), name, None) is True else "--mpk-"
        return prefix + name.replace("_", "-")

    actions = add_serve_flags(FlexibleArgumentParser())._actions
    names = [x.dest.removeprefix("mpk_") for x in actions if x.dest.startswith("mpk_")]
    assert first_column("usage.md", "Flags") == set(map(flag, names))


def test_each_reason_is_listed():
    assert first_column("monitoring.md", "Why a step ran on stock") == REASONS.keys()
    assert first_column("monitoring.md", "Why the engine sampled") == SAMPLER_REASONS.keys()


def test_each_metric_is_listed():
    from vllm_mpk.engines.vllm.support import refusal

    status = Supervisor("vLLM", logging.getLogger(), refusal).status(torch.device("cpu"))
    itl = {"target_ms": 12, "mixed": 0, "missed": 0, "held": 0}
    page = generate_latest(Metrics("model", [{**status, "engine": 0, "itl": itl}])).decode()
    served = re.findall(r"^# TYPE (\S+)", page, re.MULTILINE)
    assert first_column("monitoring.md", "Metrics") == set(served)
