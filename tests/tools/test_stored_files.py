"""Files that an earlier commit wrote still open. Those in tests/stored are never edited."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from models import make_model, make_other

from vllm_mpk.ab.page import render
from vllm_mpk.compiler import compile_programs
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.tunings import load_tuning, tuning_path
from vllm_mpk.targets.gpus import KNOWN

STORED = Path(__file__).parents[1] / "stored/cf808b2"


def test_tunings_are_found_under_their_old_names_and_compile(monkeypatch):
    monkeypatch.setenv("MPK_CACHE_DIR", str(STORED))
    dense = make_model(num_hidden_layers=1, dtype=torch.bfloat16)
    for model in (dense, make_other("qwen3_moe", dtype=torch.bfloat16)):
        graph, gpu = trace_causal_lm(model), KNOWN["h100"]
        stored = json.loads(tuning_path(graph, gpu).read_text())["tuning"]
        assert asdict(tuning := load_tuning(graph, gpu)).items() >= stored.items()
        assert compile_programs(graph, 8, tuning)[0].tuning == tuning


def test_an_ab_report_renders_with_its_figures():
    report = json.loads((STORED / "report.json").read_text())
    html = render(report)
    assert len(report["levels"]) == 2
    for level in report["levels"]:
        assert "{low:.3f} to {high:.3f}".format(**level["speedup"]) in html
        assert all("{median:.2f}/".format(**x["tpot_ms"]) in html for x in level["arms"])
