"""Merge results files from other machines into benchmarks/results.json.

Every benchmark writes its figures to that file through `record`, and figures.py turns the file into
the docs' tables. It holds the latest run of each benchmark and model. Earlier runs are in git.

    MPK_RESULTS   names another file to write, such as one that will be copied off this machine.
    MPK_COMMIT    names the commit, for a copy of the tree that has no .git.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from vllm_mpk.targets.gpus import PRETEND, Gpu

FORMAT = 1
ROOT = Path(__file__).resolve().parents[1]
COMMITTED = ROOT / "benchmarks/results.json"
PACKAGES = ("vllm", "sglang", "transformers", "torch", "flashinfer-python")
MEASURED_CODE = ("vllm_mpk", "csrc", "benchmarks", ":!benchmarks/results.json")
WORKLOAD = ("case", "sampling", "rate", "cache")  # These fields tell the rows of a run apart.

Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """A run is only ever replaced whole, so stock and the megakernel in a row ran together."""

    benchmark: str
    model: str
    variant: str  # It tells apart runs of one model that are all kept, such as 2 and 4 ranks.
    card: str
    commit: str | None
    date: str  # It is in ISO 8601 and UTC, so dates sort as text.
    command: str
    versions: dict[str, str]
    counters: dict[str, int]  # They count the megakernel's work, and so show that it ran.
    rows: list[Row]
    details: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.rows:
            raise ValueError(f"{self} has no rows")
        if min(self.counters.values(), default=0) <= 0 and not self.details.get("is_stock"):
            raise ValueError(f"{self} does not show that the megakernel ran: {self.counters}")

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.benchmark, self.model, self.variant, self.card

    @property
    def workloads(self) -> set[str]:
        """Names what each row measured."""
        return {", ".join(f"{x} {row[x]}" for x in WORKLOAD if x in row) for row in self.rows}

    def __str__(self) -> str:
        return f"the run of {', '.join(filter(None, self.key))} on {self.date}"


def record(
    benchmark: str,
    model: str,
    rows: list[Row],
    counters: dict[str, int],
    variant: str = "",
    **details: Any,
) -> Run:
    """Store this process's run in place of the last one. `details` hold for all of its rows."""
    run = Run(
        benchmark=benchmark,
        model=Path(model).name,
        variant=variant,
        card=_card(),
        commit=_commit(),
        date=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        command=_command(),
        versions=_versions(),
        counters=counters,
        rows=rows,
        details=details,
    )
    store([run], path := destination(), only_later=False)
    print(f"Recorded {run} in {path}", flush=True)
    if not run.commit:
        print("Its commit is unknown. Set MPK_COMMIT, or merge it with --commit.", file=sys.stderr)
    return run


def counters_of(status: dict[str, Any]) -> dict[str, int]:
    """Take the counters for `record` from an engine's status."""
    return {name: status[name] for name in ("tokens", "launches")}


def mixed_tokens(status: dict[str, Any]) -> int:
    """Count the megakernel's decoded tokens that shared their step with a prompt."""
    return int(status["engine_sampled"].get("prompt", 0))


def share_of_tokens(before: dict[str, Any], after: dict[str, Any]) -> float:
    """Give the megakernel's share of the tokens that were decoded between two statuses."""
    ours = after["tokens"] - before["tokens"]
    return ours / (ours + sum(after["fallbacks"].values()) - sum(before["fallbacks"].values()))


def destination() -> Path:
    return Path(os.getenv("MPK_RESULTS") or COMMITTED)


def load(path: Path = COMMITTED) -> list[Run]:
    try:
        document = json.loads(path.read_text("utf-8"))
        if document["format"] != FORMAT:
            raise ValueError(f"it has format {document['format']}")
        return [Run(**run) for run in document["runs"]]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a results file of format {FORMAT}: {error}") from None


def store(runs: Iterable[Run], path: Path, only_later: bool) -> list[Run]:
    """Return the runs that were stored. Several processes may call this at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        kept = {run.key: run for run in load(path)} if path.exists() else {}
        stored = []
        for run in runs:
            if not (only_later and run.key in kept and run.date <= kept[run.key].date):
                kept[run.key] = run
                stored.append(run)
        document = {"format": FORMAT, "runs": [asdict(kept[key]) for key in sorted(kept)]}
        # The rename is atomic, so a process that is killed leaves the old file whole.
        draft = Path(f"{path}.draft")
        draft.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", "utf-8")
        draft.replace(path)
    return stored


def merge(source: Path, path: Path, commit: str | None = None) -> None:
    """The source may be a copy of the whole file, so a run only replaces an earlier one."""
    runs = [replace(run, commit=run.commit or commit) for run in load(source)]
    if unknown := [run for run in runs if not run.commit]:
        raise ValueError(f"{unknown[0]} names no commit; give it with --commit")
    earlier = {run.key: run.workloads for run in load(path)} if path.exists() else {}
    stored = store(runs, path, only_later=True)
    for run in runs:
        print(f"Took {run}." if run in stored else f"Skipped {run}, which is not the later one.")
        if run in stored and (lost := earlier.get(run.key, set()) - run.workloads):
            print(f"  It lacks these rows of the run that it replaced: {'; '.join(sorted(lost))}.")


def _card() -> str:
    import torch  # It is slow to import, and only a benchmark needs it.

    return Gpu.of(torch.cuda.get_device_properties()).name if torch.cuda.is_available() else "CPU"


def _commit() -> str | None:
    if given := os.getenv("MPK_COMMIT"):
        return given
    if not (ROOT / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    is_edited = git("status", "--porcelain", "--", *MEASURED_CODE)
    return git("rev-parse", "--short", "HEAD") + ("-dirty" if is_edited else "")


def _command() -> str:
    """An absolute path means nothing on another machine, so only its last part is kept."""
    script, *arguments = sys.argv
    arguments = [Path(text).name if text.startswith("/") else text for text in arguments]
    pretending = [f"{PRETEND}={card}"] if (card := os.getenv(PRETEND)) else []
    return shlex.join([*pretending, "python", f"benchmarks/{Path(script).name}", *arguments])


def _versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--commit", help="the commit of the runs that name none")
    args = parser.parse_args()
    try:
        for source in args.files:
            merge(source, destination(), args.commit)
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
