"""The docs' tables against the code, and their links."""

import ast
import re
from pathlib import Path

import pytest
import torch
from models import FAMILIES, MIXTURES, OTHERS
from multimodal import CONFIGS as MULTIMODAL

from vllm_mpk.ops.attention import HEAD_SIZES
from vllm_mpk.ops.experts import MAX_EXPERTS, MAX_TOP_K
from vllm_mpk.runtime.decoder import DTYPES
from vllm_mpk.targets import target_of
from vllm_mpk.targets.gpus import KNOWN

ROOT = Path(__file__).parents[2]
IN_OWN_TESTS = ["gemma4_text", "qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_next", "lfm2"]


def test_the_support_table_lists_what_is_tested():
    page = (ROOT / "docs/models.md").read_text()
    assert set(re.findall(r"^\| .* \| `(\w+)` \|", page, re.MULTILINE)) == {
        name.split()[0] for name in [*FAMILIES, *OTHERS, *MIXTURES, *MULTIMODAL, *IN_OWN_TESTS]
    }
    (sizes,) = re.findall(r"^\| Head size \| (.*) \|", page, re.MULTILINE)
    assert tuple(map(int, re.findall(r"\d+", sizes))) == HEAD_SIZES
    assert f"Up to {MAX_EXPERTS} a layer, and {MAX_TOP_K} a token" in page
    (dtypes,) = re.findall(r"^\| Dtype \| (.*) \|", page, re.MULTILINE)
    assert [getattr(torch, x) for x in re.findall(r"`(\w+)`", dtypes)] == list(DTYPES["cuda"])


def test_the_table_of_gpus_is_that_of_the_targets():
    page = (ROOT / "docs/gpus.md").read_text()
    rows = re.findall(r"^\| (sm_\d+) \| ([^|]*) \| (\d[^|]*) \|", page, re.MULTILINE)
    listed = {card: (sm, ring) for sm, cards, ring in rows for card in cards.split(", ")}
    targets = {f"`{card}`": target_of(gpu) for card, gpu in KNOWN.items()}
    for card, target in targets.items():
        rings = sorted({target.max_ring_stages(spares_scratch=x) for x in (False, True)})
        assert listed.pop(card) == (target.name, " or ".join(map(str, rings)))
    assert not listed


def test_every_kind_of_fault_has_its_tests_in_the_column_of_their_device():
    needs_gpu = {
        (node.name, "pytest.mark.gpu" in map(ast.unparse, node.decorator_list))
        for path in ROOT.glob("tests/*/test_*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
    }
    table = (ROOT / "docs/development.md").read_text().partition("## Known kinds of fault")[2]
    _header, _rule, *rows = re.findall(r"^\|(.*)\|(.*)\|(.*)\|$", table, re.MULTILINE)
    assert rows
    for kind, *columns in rows:
        named = {
            (name, is_gpu_column)
            for column, is_gpu_column in zip(columns, (False, True), strict=True)
            for name in re.findall(r"`(\w+)`", column)
        }
        assert named and named <= needs_gpu, kind


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
