import os
import shutil
import tempfile
from pathlib import Path

import pytest

import farspan


@pytest.fixture(scope="session", autouse=True)
def world():
    os.environ.setdefault("FARSPAN_TIMEOUT", "120")
    world = farspan.init()
    assert world.size == int(os.environ.get("EXPECTED_RANKS", "1"))
    return world


@pytest.fixture
def directory(world):
    """A directory that all ranks share."""
    path = Path(world.broadcast(tempfile.mkdtemp() if world.rank == 0 else None))
    yield path
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(path)


def pytest_runtest_logreport(report):
    # The other ranks may be waiting for this one.
    if report.failed and farspan.init().size > 1:
        farspan.init().abort(f"{report.nodeid} failed\n{report.longreprtext}")
