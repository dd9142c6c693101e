"""The ranks start with torchtitan loaded, and its own run without distckpt is what the tests compare with."""

import shutil

import pytest

from benchmarks.titan_setup import make_assets
from tests.frameworks.torchtitan.jobs import run_stock
from tests.support.ranks import preload, run_ranks

preload("benchmarks.titan_setup", "tests.frameworks.torchtitan.jobs")


@pytest.fixture(scope="session")
def _stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("titan")
    make_assets(folder / "assets")
    return folder, run_ranks(2, run_stock, folder / "stock")[0]


@pytest.fixture
def stock(_stock, tmp_path):
    """The undisturbed run. `tmp_path` gets its assets, and in "stock" its checkpoints of steps 3, 6 and 8."""
    shutil.copytree(_stock[0], tmp_path, dirs_exist_ok=True)
    return _stock[1]
