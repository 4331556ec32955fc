"""The file that benchmarks write their figures to."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import results


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("MPK_RESULTS", str(path := tmp_path / "new" / "results.json"))
    monkeypatch.setenv("MPK_COMMIT", "abc1234")
    return path


def record(model, *times):
    return results.record("engine", model, [{"ms": ms} for ms in times], {"tokens": 8})


def test_a_run_names_its_origin(path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["/src/benchmarks/engine.py", "/models/tiny", "--force"])
    run = record("/models/tiny", 1.0)
    assert results.load(path) == [run]
    assert (run.model, run.commit) == ("tiny", "abc1234")
    assert run.command == "python benchmarks/engine.py tiny --force"
    assert "torch" in run.versions


def test_a_run_replaces_all_of_its_models_rows_and_no_others(path):
    record("a", 1.0, 2.0)
    other = record("b", 3.0)
    assert [record("a", 4.0), other] == results.load(path)


@pytest.mark.parametrize("counters", [{}, {"tokens": 0, "tasks": 5}])
def test_a_run_without_the_megakernel_is_refused(path, counters):
    with pytest.raises(ValueError, match="does not show that the megakernel ran"):
        results.record("engine", "a", [{"ms": 1.0}], counters)
    assert not path.exists()


def test_runs_that_end_together_are_all_kept(path):
    run = record("a", 1.0)
    runs = [replace(run, model=f"b{index:02}") for index in range(16)]
    with ThreadPoolExecutor(len(runs)) as threads:
        list(threads.map(lambda own: results.store([own], path, only_later=False), runs))
    assert results.load(path) == [run, *runs]


def test_a_merge_keeps_the_later_run(path, tmp_path):
    ours = [record("a", 1.0), record("b", 2.0)]
    theirs = [replace(ours[0], date="2000-01-01"), replace(ours[1], date="3000-01-01")]
    results.store(theirs, source := tmp_path / "theirs.json", only_later=False)
    results.merge(source, path)
    assert results.load(path) == [ours[0], theirs[1]]


def test_a_merge_names_the_rows_that_it_loses(path, tmp_path, capsys):
    rows = [{"case": "1 x 39"}, {"case": "8 x 39"}]
    later = replace(results.record("engine", "a", rows, {"tokens": 8}), date="3000", rows=rows[:1])
    results.store([later], source := tmp_path / "theirs.json", only_later=False)
    results.merge(source, path)
    assert "that it replaced: case 8 x 39." in capsys.readouterr().out


def test_a_run_from_a_tree_without_git_gets_its_commit_when_merged(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPK_COMMIT")
    monkeypatch.setattr(results, "ROOT", tmp_path)
    run, merged = record("a", 1.0), tmp_path / "merged.json"
    with pytest.raises(ValueError, match="names no commit"):
        results.merge(path, merged)
    results.merge(path, merged, "def5678")
    assert results.load(merged) == [replace(run, commit="def5678")]


@pytest.mark.parametrize("text", ["", "[]", json.dumps({"format": 2, "runs": []})])
def test_a_file_of_another_format_is_named_and_left_alone(path, text):
    path.parent.mkdir()
    path.write_text(text)
    with pytest.raises(ValueError, match="is not a results file of format 1"):
        record("a", 1.0)
    assert path.read_text() == text
