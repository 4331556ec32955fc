"""Compiles the CUDA source on standard input. It writes NVRTC's report, a NUL and the cubin.

NVRTC keeps some of a compile's options for every later one in its process, so another library's use
of it can make the megakernel slower, or make it spill. Each build therefore runs this file as a
script, in a process of its own. It imports nothing of the package, and so starts quickly.
"""

import io
import sys

from cuda import core


def main(architecture: str, include_path: str) -> None:
    options = core.ProgramOptions(
        arch=architecture,
        std="c++17",
        include_path=include_path,
        device_as_default_execution_space=True,
        ptxas_options="-v",
        no_cache=True,  # The driver's cache would swallow the report.
    )
    log = io.StringIO()
    cubin = core.Program(sys.stdin.read(), "c++", options).compile("cubin", logs=log)
    report = log.getvalue().replace("\0", "").encode()
    sys.stdout.buffer.write(report + b"\0" + bytes(cubin.code))


if __name__ == "__main__":
    main(*sys.argv[1:])
