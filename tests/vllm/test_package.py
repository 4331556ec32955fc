"""The package outside the checkout: as a wheel, and installed from a git URL."""

import os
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
from servers import PLAIN, serving, status

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
ROOT = Path(__file__).parents[2]
QUICK_BUILD = {"CXXFLAGS": "-O0"}


def copy_of_the_checkout(folder):
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build")
    return shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that one is tested too."""
    folder = tmp_path_factory.mktemp("package")
    source = copy_of_the_checkout(folder)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(command, check=True, env=os.environ | QUICK_BUILD)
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


def install_from_git(folder):
    """Returns where it was installed. Only what git tracks gets there."""
    source, site = copy_of_the_checkout(folder), folder / "site"
    shutil.copy(ROOT / ".gitignore", source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in ("init -q", "add -A", "commit -q --no-gpg-sign -m test"):
        subprocess.run([*git, *step.split()], cwd=source, check=True)
    installer = [sys.executable, "-m", "pip", "install"]
    if shutil.which("uv"):  # Its environments have no pip.
        installer = ["uv", "pip", "install", "--python", sys.executable, "--no-cache"]
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", site]
    command = [*installer, *options, f"vllm-mpk @ git+{source.as_uri()}"]
    subprocess.run(command, cwd=folder, check=True, env=os.environ | QUICK_BUILD)
    shutil.rmtree(source)
    return site


def test_an_install_from_git_serves_and_prints_no_harmless_warning(tmp_path, monkeypatch, capfd):
    site = install_from_git(tmp_path)
    monkeypatch.chdir(tmp_path)
    where = [sys.executable, "-c", "import vllm_mpk._C as x; print(x.__file__)"]
    found = subprocess.check_output(where, env=PLAIN | {"PYTHONPATH": str(site)}, text=True)
    assert Path(found).is_relative_to(site)
    model = save(make_model("llama").bfloat16(), tmp_path / "model")
    flags = "--max-model-len 64 --kv-cache-memory-bytes 50000000 --gpu-memory-utilization 0.02"
    command = [site / "bin/vllm-mpk", "serve", model, *flags.split()]
    capfd.readouterr()
    with serving(command, PYTHONPATH=str(site)) as client:
        request = {"prompt": [5, 6], "max_tokens": 5, "temperature": 0, "ignore_eos": True}
        client.post("/v1/completions", json=request).raise_for_status()
        assert status(client)["tokens"] == 4
        log = "".join(capfd.readouterr())
    warnings = [line for line in log.splitlines() if re.search("WARNING|Warning", line)]
    ours = [x for x in warnings if re.search("mpk|megakernel|reference executor", x, re.I)]
    assert [x.rpartition("] ")[2] for x in ours] == [
        "No GPU: the reference executor shows correctness, not speed."
    ]
