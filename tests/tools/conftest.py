"""The tests of a module share one scripted server."""

import pytest
from scripted_server import scripted_server


@pytest.fixture(scope="module")
def running():
    with scripted_server() as server:
        yield server


@pytest.fixture
def server(running):
    running.reset()
    return running
