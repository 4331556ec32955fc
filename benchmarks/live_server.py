"""Start a server with random weights, and record what `vllm-mpk ab` measures on it.

Other arguments go to the server.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from harness.cases import model
from harness.serving import serving
from harness.tables import show
from results import Row, counters_of, record

SERVER = "--load-format dummy --skip-tokenizer-init --disable-uvicorn-access-log"


def row_of(level: dict[str, Any]) -> Row:
    stock, megakernel = level["arms"]
    return {
        "concurrency": level["concurrency"],
        "stock_ms": stock["tpot_ms"]["median"],
        "megakernel_ms": megakernel["tpot_ms"]["median"],
        "speedup": level["speedup"]["ratio"],
        "megakernel_share": megakernel["counters"]["megakernel_share"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=model)
    parser.add_argument("--concurrency", nargs="+", default=["1", "4", "16"])
    parser.add_argument("--rounds", default="4", help="default: %(default)s")
    parser.add_argument("--output-len", default="64", help="default: %(default)s")
    args, flags = parser.parse_known_args()
    command = ["-m", "vllm_mpk", "serve", args.model, *SERVER.split(), *flags]
    with serving(command) as (server, _), tempfile.TemporaryDirectory() as folder:
        ab = [sys.executable, "-m", "vllm_mpk", "ab", "--url", str(server.base_url)]
        load = ["--rounds", args.rounds, "--output-len", args.output_len]
        subprocess.run(
            [*ab, *load, "--concurrency", *args.concurrency, "--out", folder], check=True
        )
        report = json.loads(Path(folder, "report.json").read_text("utf-8"))
        counters = counters_of(server.get("/v1/mpk/status").raise_for_status().json())
    if report["problems"]:
        sys.exit(" ".join(report["problems"]))
    rows = [row_of(level) for level in report["levels"]]
    show(record("live_server", args.model, rows, counters, variant=f"vLLM {version('vllm')}"))


if __name__ == "__main__":
    main()
