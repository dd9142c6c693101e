"""The `--all` option, and fixtures for more than one folder of tests."""

import gc
import os

import pytest

from tests.support.s3 import Link, S3Server

# TRL and bitsandbytes would reach for the Hub. Its client reads these as it is imported, here and in every child.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="module")
def quick_collections():
    """For tests that call `gc.collect()`. It takes seconds to walk all that a worker has imported, so hide that."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def _s3_process(request, tmp_path_factory):
    """If any test will need the server, it warms up behind the tests that come first."""
    server = S3Server(tmp_path_factory.mktemp("s3"))
    if any("s3_server" in item.fixturenames for item in request.session.items):
        server.launch()
    yield server
    server.kill()


@pytest.fixture(scope="session")
def s3_server(_s3_process):
    _s3_process.start()
    return _s3_process


@pytest.fixture
def s3_link(s3_server, monkeypatch):
    """The way to the server. The environment points this process and its children down it."""
    link = Link(s3_server)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in link.environment.items():
        monkeypatch.setenv(name, value)
    yield link
    link.close()


@pytest.fixture
def s3_url(s3_server, s3_link):
    """An unused folder in S3."""
    return s3_server.new_url()
