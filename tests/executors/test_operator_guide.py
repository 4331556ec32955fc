"""The two files in docs/operators.md are all that a new operator needs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from models import make_model

from vllm_mpk import UnsupportedError
from vllm_mpk.frontend.transformers import trace_causal_lm

ROOT = Path(__file__).parents[2]
STABLELM = {"partial_rotary_factor": 0.5, "bos_token_id": 1, "eos_token_id": 2}
CHECK = f"""
import sys
import torch
from models import make_model
from rig import Rig
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.runtime.build import compile_kernel, kernel_source

error = Rig(make_model("stablelm", sys.argv[1], **{STABLELM})).worst_error([9, 30, 2])
assert error <= 1, error

graph = trace_causal_lm(make_model("stablelm", dtype=torch.bfloat16, **{STABLELM}))
source = kernel_source(compile_program(graph, 132, False, Tuning()), 8)
assert "mpk::LayerNorm<" in source
print(compile_kernel(source)[1])
"""


def test_the_example_model_needs_the_operator():
    with pytest.raises(UnsupportedError, match=r"unknown operator: aten\.native_layer_norm"):
        trace_causal_lm(make_model("stablelm", **STABLELM))


@pytest.mark.slow
def test_the_example_matches_pytorch_and_compiles(device, tmp_path):
    """The files go into a copy of the package, which another process imports."""
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    shutil.copytree(ROOT / "vllm_mpk", tmp_path / "vllm_mpk", symlinks=True)
    page = (ROOT / "docs/operators.md").read_text()
    files = dict(re.findall(r"```\w+\n(?:#|//) (\S+)\n(.*?)```", page, re.DOTALL))
    assert list(files) == ["vllm_mpk/ops/layer_norm.py", "csrc/ops/layer_norm.cuh"]
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    done = subprocess.run(
        [sys.executable, "-c", CHECK, device],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'tests/support'}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "0 bytes spill stores" in done.stdout and "warning" not in done.stdout
