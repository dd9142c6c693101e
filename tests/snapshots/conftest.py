import functools
import shutil

import pytest

from tests.snapshots.jobs import Launcher, crash_after, crashed, uninterrupted
from tests.support.ranks import run_ranks


@pytest.fixture
def new_launcher():
    launchers = []

    def start():
        launchers.append(Launcher())
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.lose_memory()
        launcher.end()


@pytest.fixture
def launcher(new_launcher):
    return new_launcher()


@pytest.fixture(scope="session")
def _left_behind(tmp_path_factory):
    run, launcher = tmp_path_factory.mktemp("left") / "run", Launcher()
    try:
        crashed(2, crash_after, run, launcher.pid, range(1, 4), {"every": 2})
        # Again, since the first job may have died before its save was committed.
        crashed(2, crash_after, run, launcher.pid, range(4, 6), {"every": 1000})
    finally:
        launcher.end()
    return run


@pytest.fixture
def left_behind(_left_behind, tmp_path):
    """A run of two ranks with a checkpoint of step 2, and a snapshot of step 5 that its keeper has written."""
    return shutil.copytree(_left_behind, tmp_path / "run")


@pytest.fixture(scope="session")
def oracle():
    """Each rank's final digest in a run that nothing disturbs."""
    return functools.cache(lambda loop, world=2: run_ranks(world, uninterrupted, loop))
