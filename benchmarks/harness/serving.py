"""A server under test runs in processes of its own, on a free port."""

import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

# A server takes long to bind its port, and the system could meanwhile give that port to another
# process. So these lie below the ephemeral ports, which start at 16,000 in gVisor.
PORTS = range(10_000, 16_000)
POLL_SECONDS, CLOSING_SECONDS = 0.2, 15


def free_port() -> int:
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"No port from {PORTS[0]} to {PORTS[-1]} is free.")


class Server:
    """It runs Python with these arguments. `started` is done once it is healthy, or has ended."""

    def __init__(self, arguments: list[str], environment: dict[str, str]) -> None:
        port = free_port()
        command = [sys.executable, *arguments, "--host", "127.0.0.1", "--port", str(port)]
        self.environment = environment
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300)
        # SGLang may kill its whole process group.
        self.process = subprocess.Popen(
            command, stdout=sys.stderr, env=os.environ | environment, start_new_session=True
        )
        self.started = ThreadPoolExecutor(1).submit(self._await_health)

    def close(self) -> None:
        """Once this returns, the server's memory is free, even if the server had hung."""
        processes = []
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                processes = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(CLOSING_SECONDS)
        self.process.kill()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self.client.close()

    def _await_health(self) -> None:
        while not is_up(self.client):
            if self.process.poll() is not None:
                raise RuntimeError("the server did not start")
            time.sleep(POLL_SECONDS)


@contextmanager
def serving(arguments: list[str]) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Run Python with these arguments, and wait until the server is healthy."""
    with closing(Server(arguments, {})) as server:
        if server.started.exception():
            sys.exit("The server did not start.")
        yield server.client, psutil.Process(server.process.pid)


def metric(client: httpx.Client, name: str) -> int:
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return int(sum(x.value for family in families for x in family.samples if x.name == name))


def is_up(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
