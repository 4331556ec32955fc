"""Commands and real servers, each in processes of its own."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from harness.serving import free_port, is_up

from vllm_mpk.engines.vllm.environment import CPU_VARIABLES

SUPPORT = Path(__file__).parent
VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
VLLM_MPK = [sys.executable, "-m", "vllm_mpk"]


def path_with(*folders):
    """Returns a PYTHONPATH that has these folders, and the modules beside this one."""
    return os.pathsep.join(map(str, filter(None, [*folders, SUPPORT, os.getenv("PYTHONPATH")])))


# vllm-mpk must find the CPU by itself, and engines run in processes of their own.
PLAIN = {
    name: value
    for name, value in os.environ.items()
    if name not in {*CPU_VARIABLES, "VLLM_ENABLE_V1_MULTIPROCESSING"}
} | {"PYTHONPATH": path_with()}


def run(command, **options):
    options = {"env": PLAIN, **options}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    if done.returncode:  # A failure's report is drawn from the test's output.
        print(done.stdout, done.stderr, sep="\n")
    return done


@contextmanager
def serving(command, log=None, **variables):
    port = free_port()
    env = {**PLAIN, **variables}
    server = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)],
        env=env,
        stdout=log,
        start_new_session=True,  # SGLang may kill its whole process group.
    )
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
            for _ in range(3000):
                assert server.poll() is None, "the server stopped"
                if is_up(client):
                    break
                time.sleep(0.2)
            else:
                raise TimeoutError("the server was not healthy after ten minutes")
            yield client
    except BaseException:
        if log:  # The failure's report is drawn from the test's output.
            print(Path(log.name).read_text(errors="replace"))
        raise
    finally:
        server.terminate()
        server.wait(120)


def status(client):
    return client.get("/v1/mpk/status").raise_for_status().json()


def switch(client, enabled):
    return client.post("/v1/mpk/enable", json={"enabled": enabled})
