"""The tables and the plot in the docs come from the results file."""

import shutil
from dataclasses import replace

import figures
import pytest
from harness.summaries import SUMMARIES
from harness.tables import LAYOUTS
from results import ROOT, Run, load


def test_the_docs_show_the_recorded_results():
    assert not [*figures.outdated(ROOT, load())], "run python benchmarks/figures.py"


def test_every_run_names_its_commit():
    for run in load():
        assert run.commit and not run.commit.endswith("-dirty"), str(run)


def test_every_summary_has_a_place_in_the_docs_and_no_table_has_two():
    text = "".join(page.read_text() for page in figures.pages(ROOT))
    names = [name for _, name, _ in figures.BLOCK.findall(text)]
    assert len(names) == len(set(names)) and set(names) >= {*SUMMARIES, "arrivals"}
    assert {run.benchmark for run in load()} <= set(LAYOUTS), "see benchmarks/harness/tables.py"


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def run_of(benchmark, model, variant, rows, card="NVIDIA H200", **details):
    return Run(benchmark, model, variant, card, "abc", "3000", "true", {}, {"x": 1}, rows, details)


def times(case, stock, ours, sampling="greedy"):
    row = {"case": case, "sampling": sampling, "stock_ms": stock, "megakernel_ms": ours}
    return row | {"floor_ms": 1.0}


def test_a_new_figure_outdates_every_place_that_shows_it(copy):
    runs = [*load(), run_of("engine", "qwen3-8b", "packed", [times("1 x 39", 9.876, 4.938)])]
    places = [copy / name for name in ("README.md", "docs/benchmarks.md", "docs/decode.png")]
    assert [*figures.outdated(copy, runs)] == places
    figures.update(copy, runs)
    assert not [*figures.outdated(copy, runs)]
    assert "| H200 | 9.88 | **4.94** | 2.00 |" in places[0].read_text()
    assert "| 9.876 | 4.938 | 1.000 | 2.00 |" in places[1].read_text()


def server(name, tpot, itl, ttft, started="2030-01-01T12:00:00", **details):
    row = {"median_tpot_ms": tpot, "p99_itl_ms": itl, "median_ttft_ms": ttft, "p99_ttft_ms": 99}
    rows = [{"rate": 2, **dict.fromkeys(row, 1)}, {"rate": 8, **row}]
    return run_of("arrivals", "qwen3-8b", name, rows, started=started, **details)


ARRIVALS = [
    server("Stock", 9, 48, 40, arm="stock"),
    server("Plugin", 6, 47, 41, arm="plugin"),
    server("Plugin, target 12 ms", 8, 12.5, 90, arm="target", target_ms=12),
    server("Stock, 128 tokens a step", 7, 9, 300, arm="tuned", batched_tokens=128),
    server(
        "Stock, 320 tokens a step",
        10,
        13,
        120,
        "2030-01-01T12:00:05",
        arm="tuned",
        batched_tokens=320,
    ),
]


def test_the_target_is_compared_with_the_stock_server_of_the_nearest_p99():
    rows = SUMMARIES["load"](ARRIVALS).splitlines()
    assert any("| 9.00 | 6.00 | 1.50 |" in row and "Median TPOT" in row for row in rows)
    assert any("| 12.50 |" in row and "p99 ITL" in row and "320 tokens" in row for row in rows)
    assert any("| 120.00 | 90.00 | 1.33 |" in row and "320 tokens" in row for row in rows)
    assert not any("128 tokens" in row for row in rows)


@pytest.mark.parametrize(("arm", "figure"), [("plugin", "TPOT"), ("target", "ITL")])
def test_servers_of_different_runs_are_not_compared(arm, figure):
    stocks = [run for run in ARRIVALS if run.details["arm"] in ("stock", "tuned")]
    later = server("Plugin", 6, 47, 41, "2030-01-01T12:05:00", arm=arm, target_ms=12)
    assert figure not in SUMMARIES["load"]([*stocks, later])


def test_arrivals_are_plotted_once_they_are_recorded(copy):
    others = [run for run in load() if run.benchmark != "arrivals"]
    for runs, is_shown in ((others, False), (others + ARRIVALS, True)):
        figures.update(copy, runs)
        assert not [*figures.outdated(copy, runs)]
        assert ("(arrivals.png)" in (copy / "docs/benchmarks.md").read_text()) == is_shown
        assert (copy / "docs/arrivals.png").exists() == is_shown


def test_another_targets_code_is_listed_beside_hoppers():
    row = {"case": "1 x 295", "megakernel_ms": 4.0, "floor_ms": 3.0}
    own = run_of("kernel", "qwen3-8b", "", [row], target="sm_90", sms=132)
    card, details = "NVIDIA H200 as NVIDIA A100-SXM4-80GB", {"target": "sm_80", "sms": 108}
    other = replace(own, card=card, details=details, rows=[row | {"megakernel_ms": 5.0}])
    text = SUMMARIES["targets"]([own, other, replace(own, model="qwen3-0.6b")])
    assert "| sm_80 | H200 as A100 | 108 | 5.000 | 3.000 | 60% |" in text
    assert "| sm_90 | H200 | 132 | 4.000 | 3.000 | 75% |" in text
    assert "0.6B" not in text
