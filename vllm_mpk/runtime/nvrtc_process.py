"""Compiles the CUDA source on standard input. It writes NVRTC's report, a NUL and the cubin.

NVRTC keeps some of a compile's options for every later one in its process, so another library's use
of it can make the megakernel slower, or make it spill. Each build therefore runs this file as a
script, in a process of its own. It imports only NVRTC's bindings, since cuda.core's import would
add a sixth to a build.
"""

import sys

from cuda.bindings import nvrtc


def main(architecture: str, include_path: str) -> None:
    options = [
        f"--gpu-architecture={architecture}".encode(),
        f"--include-path={include_path}".encode(),
        b"--std=c++17",
        b"--device-as-default-execution-space",
        b"--ptxas-options=-v",
        b"--no-cache",  # The driver's cache would swallow the report.
    ]
    _, program = nvrtc.nvrtcCreateProgram(sys.stdin.buffer.read(), b"megakernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    report = log.replace(b"\0", b"")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        sys.exit(f"{status.name}\n{report.decode()}")
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    sys.stdout.buffer.write(report + b"\0" + cubin)


if __name__ == "__main__":
    main(*sys.argv[1:])
