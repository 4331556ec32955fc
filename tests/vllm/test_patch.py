"""The upstream patch, applied to a copy of the installed vLLM."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import vllm
from engines import save
from models import make_model
from servers import VLLM_MPK, path_with, run, serving, status

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
PATCH = Path(__file__).parents[2] / "patches/vllm-0.36-executor.patch"
THROUGH_THE_REGISTRY = """
from vllm import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.plugins import load_general_plugins

load_general_plugins()
flags = ["--model", ".", "--executor", "mpk", "--mpk-force"]
parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
print("workers", parsed.worker_cls, EngineArgs(".", executor="mpk").worker_cls)
"""


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    """All but the files that it changes are links."""
    folder = tmp_path_factory.mktemp("patched")
    installed = Path(vllm.__file__).parent
    shutil.copytree(installed, folder / "vllm", copy_function=os.symlink)
    for name in re.findall(r"^--- a/(.*)", PATCH.read_text(), re.MULTILINE):
        (folder / name).unlink()
        shutil.copy(installed.parent / name, folder / name)
    subprocess.run(["git", "apply", PATCH], cwd=folder, check=True)
    return folder


def test_its_own_tests_pass(patched):
    done = run([sys.executable, "-m", "pytest", "tests"], cwd=patched, env=None)
    assert "2 passed" in done.stdout, done.stdout


def test_the_plugin_leaves_the_flag_to_vllm(patched):
    done = run([sys.executable, "-c", THROUGH_THE_REGISTRY], cwd=patched, env=None)
    assert "workers auto vllm_mpk.engines.vllm.worker.worker.MpkWorker" in done.stdout, done.stderr


def test_a_server_starts_through_it(patched, tmp_path):
    path = save(make_model("qwen3", dtype=torch.bfloat16), tmp_path)
    flags = (
        "--max-model-len 64 --kv-cache-memory-bytes 50000000 --gpu-memory-utilization 0.02 "
        "--enforce-eager --mpk-force --mpk-max-burst 1 --no-mpk-wide --no-mpk-prefill"
    )
    command = [*VLLM_MPK, "serve", path, *flags.split()]
    with serving(command, PYTHONPATH=path_with(patched)) as client:
        request = {"prompt": [5, 6], "max_tokens": 5, "temperature": 0, "ignore_eos": True}
        client.post("/v1/completions", json=request).raise_for_status()
        assert (status(client)["tokens"], status(client)["bursts"]) == (4, {"1": 4})
