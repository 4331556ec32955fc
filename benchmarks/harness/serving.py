"""A server under test runs in processes of its own, on a free port."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
import psutil


@contextmanager
def serving(arguments: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Run Python with these arguments, and wait until the server is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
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
    with suppress(httpx.ConnectError):
        return client.get("/health").is_success
    return False
