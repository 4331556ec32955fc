"""Compiles a kernel's CUDA source for the host with g++, into the tests' kernel cache."""

import functools
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from vllm_mpk.runtime import build
from vllm_mpk.runtime.cache import cache_folder, write_atomically

HERE = Path(__file__).parent
COMPILE = "g++ -std=c++20 -march=x86-64-v3 -fPIC -g1 -w -fno-strict-aliasing -fwrapv"
COMPILE += " -ffp-contract=off -fno-omit-frame-pointer -fno-semantic-interposition"
# As csrc is formatted, a function is one line, or ends at the indentation at which it starts.
FUNCTION = re.compile(r"^( *)(__device__ [^{;]*) \{(?: .*\}$|\n(?:.*\n)*?\1\}$)", re.MULTILINE)
KERNEL = """#include "builtins.h"
#line 1 "kernel.cu"
{source}
#include "ptx.h"
extern "C" void enter(const mpk::Launch* launch) {{ {entry}(*launch); }}
"""


def without_ptx(source):
    """Cuts each function that holds inline PTX down to its declaration. No line moves."""

    def cut(function):
        if not re.search(r"\basm\b", function[0]):
            return function[0]
        declaration = f"{function[1]}{function[2]};"
        return declaration + "\n" * (function[0].count("\n") - declaration.count("\n"))

    return FUNCTION.sub(cut, source)


def read(folder, *patterns):
    paths = sorted(path for pattern in patterns for path in folder.rglob(pattern))
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def compiled(files, arguments):
    """Returns the path of g++'s output for these files, which are given by name and content."""
    command = [*COMPILE.split(), "-I.", *arguments, "-o", "output"]
    digest = hashlib.sha256(repr((files, command)).encode()).hexdigest()
    if not (cached := cache_folder() / "emulator" / digest[:32]).exists():
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                (path := Path(folder, name)).parent.mkdir(exist_ok=True)
                path.write_text(content)
            command.append(f"-fdebug-prefix-map={folder}=.")
            process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if process.returncode:
                raise RuntimeError(f"g++ failed:\n{process.stderr[:6000]}")
            write_atomically(cached, Path(folder, "output").read_bytes())
    return cached


@functools.cache
def machine():
    files = read(HERE, "machine.*", "collectives.cpp")
    return compiled(files, ["-O2", "-r", "machine.cpp", "collectives.cpp"])


def library(source, entry):
    """Returns the path of a shared library that holds the machine and this kernel."""
    files = {name: without_ptx(x) for name, x in read(build.SOURCES, "*.cuh", "program.h").items()}
    files |= {**read(HERE, "*.h"), "kernel.cpp": KERNEL.format(source=source, entry=entry)}
    linking = ["-shared", "-Wl,-z,defs,-Bsymbolic", str(machine())]
    return compiled(files, ["-O1", "-finline-small-functions", "kernel.cpp", *linking])
