import functools

import pytest

from tests.snapshots.jobs import Launcher, uninterrupted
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
def oracle():
    """Each rank's final digest in a run that nothing disturbs."""
    return functools.cache(lambda loop, world=2: run_ranks(world, uninterrupted, loop))
