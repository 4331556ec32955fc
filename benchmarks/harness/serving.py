"""A server under test runs in processes of its own, on a free port."""

import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
import psutil

# A server takes long to bind its port, and the system could meanwhile give that port to another
# process. So these lie below the ephemeral ports, which start at 16,000 in gVisor.
PORTS = range(10_000, 16_000)


def free_port() -> int:
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"No port from {PORTS[0]} to {PORTS[-1]} is free.")


@contextmanager
def serving(arguments: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Run Python with these arguments, and wait until the server is healthy."""
    port = free_port()
    command = [sys.executable, *arguments, "--host", "127.0.0.1", "--port", str(port)]
    with (
        # SGLang may kill its whole process group.
        subprocess.Popen(command, stdout=sys.stderr, start_new_session=True) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client,
    ):
        try:
            while not is_up(client):
                if server.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(1)
            yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def is_up(client: httpx.Client) -> bool:
    with suppress(httpx.NetworkError):
        return client.get("/health").is_success
    return False
