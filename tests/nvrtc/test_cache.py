"""The kernel cache, through what befalls disks and processes."""

import pwd
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ir.graph import Rank
from vllm_mpk.ops.rotary import Rotary
from vllm_mpk.runtime import build
from vllm_mpk.targets import SM90


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MPK_CACHE_DIR", str(tmp_path))
    return tmp_path


def small_kernel(scale=1.0, must_store=False, target=SM90, **choices):
    variant = build.Variant(Rotary(64, scale), frozenset({"frequencies", "output"}))
    program = SimpleNamespace(
        variants=[variant],
        tuning=Tuning(**choices),
        dtype=torch.bfloat16,
        rank=Rank(),
        target=target,
        max_queries=1,
        drafts=0,
        is_wide=False,
    )
    return build.build(program, 8, must_store=must_store)


def test_it_is_keyed_by_the_source(folder):
    cubin, was_cached = small_kernel()
    (cached,) = folder.iterdir()
    assert not was_cached and small_kernel() == (cubin, True)
    assert cached.stat().st_mode & 0o777 == 0o644
    assert small_kernel(scale=2.0).code != cubin != small_kernel(ring_stages=9).code
    assert len(list(folder.iterdir())) == 3


def test_it_is_keyed_by_the_target():
    """The architecture is the one part of a target that the source does not show."""
    hopper, blackwell = small_kernel(), small_kernel(target=replace(SM90, architecture="sm_100a"))
    assert not blackwell.was_cached and blackwell.code != hopper.code


def test_it_is_keyed_by_the_headers_that_the_source_includes(folder, monkeypatch):
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, folder / "csrc"))
    small_kernel()
    for name, is_included in (("ops/experts.cuh", False), ("ptx/memory.cuh", True)):
        with (build.SOURCES / name).open("a") as header:
            header.write("// An edit.")
        assert small_kernel().was_cached != is_included


def test_the_kernel_takes_its_sizes_from_the_target():
    smaller = replace(SM90, shared_bytes=200 * 1024)
    assert smaller.max_ring_stages() == 9
    assert small_kernel(target=smaller).code == small_kernel(target=smaller, ring_stages=9).code


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-1], lambda x: x[:4096], lambda x: x[:900] + b"?" + x[901:]],
    ids=["emptied", "one byte short", "truncated", "one byte changed"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    cubin, _ = small_kernel()
    (cached,) = folder.iterdir()
    cached.write_bytes(damage(cached.read_bytes()))
    assert [small_kernel(), small_kernel()] == [(cubin, False), (cubin, True)]


def start(prelude="pass"):
    script = f"from test_cache import *; {prelude}; small_kernel()"
    script = f"import sys; sys.path.append('../support'); {script}"
    return subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parent)


@pytest.mark.slow
def test_two_starts_at_once_follow_a_killed_one(folder):
    killed = start("Path.replace = lambda *paths: signal.raise_signal(signal.SIGKILL)")
    assert killed.wait() == -signal.SIGKILL and not list(folder.glob("*.cubin"))
    assert [process.wait() for process in [start(), start()]] == [0, 0]
    assert small_kernel().was_cached and len(list(folder.glob("*.cubin"))) == 1


def test_a_full_disk_costs_a_compile_and_leaves_nothing(folder, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # a write then fails half-way
    try:
        cubin, _ = small_kernel()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cubin.startswith(b"\x7fELF") and "cannot be stored" in caplog.text
    assert not list(folder.iterdir())


def test_neither_nvcc_nor_a_writable_home_is_needed(folder, monkeypatch, caplog):
    (folder / "file").touch()  # permissions would not stop root
    for variable in ("HOME", "PATH", "CUDA_HOME"):
        monkeypatch.setenv(variable, str(folder / "file"))
    monkeypatch.delenv("MPK_CACHE_DIR")
    assert small_kernel().code.startswith(b"\x7fELF") and "cannot be stored" in caplog.text
    with pytest.raises(OSError, match="file"):
        small_kernel(must_store=True)


def test_a_user_with_no_home_gets_a_kernel(folder, monkeypatch):
    for variable in ("MPK_CACHE_DIR", "HOME"):
        monkeypatch.delenv(variable)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(folder)
    assert small_kernel().code.startswith(b"\x7fELF")
