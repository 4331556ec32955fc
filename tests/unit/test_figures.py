"""The tables and the plot in the docs come from the results file."""

import shutil
from dataclasses import replace

import figures
import pytest
from harness.tables import LAYOUTS
from results import ROOT, load


def test_the_docs_show_the_recorded_results():
    assert not [*figures.outdated(ROOT, load())], "run python benchmarks/figures.py"


def test_every_run_names_its_commit():
    for run in load():
        assert run.commit and not run.commit.endswith("-dirty"), str(run)


def test_every_benchmark_has_one_place_in_the_docs():
    text = "".join(page.read_text() for page in figures.pages(ROOT))
    names = [name for _, name, _ in figures.BLOCK.findall(text)]
    assert sorted(names) == sorted(["headline", *LAYOUTS])
    assert {run.benchmark for run in load()} <= set(LAYOUTS), "see benchmarks/harness/tables.py"


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_a_new_figure_outdates_every_place_that_shows_it(copy):
    row = {"case": "1 x 39", "stock_ms": 9.876, "megakernel_ms": 4.938, "floor_ms": 1.0}
    runs = load()
    runs.append(replace(next(x for x in runs if x.benchmark == "engine"), model="New", rows=[row]))
    places = [copy / name for name in ("README.md", "docs/benchmarks.md", "docs/decode.png")]
    assert [*figures.outdated(copy, runs)] == places
    figures.update(copy, runs)
    assert not [*figures.outdated(copy, runs)]
    assert "| 9.88 | **4.94** | 1.00 | 2.00 |" in places[0].read_text()
    assert "| 9.876 | 4.938 | 1.000 | 2.00 |" in places[1].read_text()
