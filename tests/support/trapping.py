"""A trap costs a process its CUDA context, so a script that traps gets a process of its own."""

import subprocess
import sys

from servers import SUPPORT


def run_apart(script):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=SUPPORT, capture_output=True, text=True, timeout=300)
