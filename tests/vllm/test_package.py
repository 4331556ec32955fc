"""The wheel, installed outside the checkout."""

import re
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from engines import save
from models import make_model
from packaging.requirements import Requirement

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that one is tested too."""
    folder = tmp_path_factory.mktemp("package")
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build")
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(command, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield archive


def test_the_cuda_sources_ship(wheel):
    sources = [ROOT / "csrc/program.h", *ROOT.glob("csrc/**/*.cu*")]
    assert {f"vllm_mpk/{path.relative_to(ROOT)}" for path in sources} <= set(wheel.namelist())


def test_installing_moves_neither_vllm_nor_torch(wheel):
    (name,) = (name for name in wheel.namelist() if re.fullmatch("[^/]+/METADATA", name))
    requirements = map(Requirement, message_from_bytes(wheel.read(name)).get_all("Requires-Dist"))
    always = {r.name: r.specifier for r in requirements if r.marker is None}
    assert not always.keys() & {"vllm", "torch"} and not any("<" in str(x) for x in always.values())


def test_the_demo_runs_from_the_wheel(wheel, tmp_path):
    wheel.extractall(tmp_path)
    script = "import vllm_mpk.cli.main as cli; print(cli.__file__); cli.main()"
    model = save(make_model("llama").bfloat16(), tmp_path / "model")
    command = [sys.executable, "-c", script, "demo", model, "--prompt", "w1", "--max-tokens", "3"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600)
    assert output.startswith(str(tmp_path)) and "2 tokens in " in output
