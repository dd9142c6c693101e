"""Unused folders in Azure and GCS, behind a link that can be cut."""

import os

import fsspec
import pytest

from tests.support.clouds import Azurite, GcsEmulator
from tests.support.s3 import Link


def _serve(kind, tmp_path_factory):
    if kind.absent:
        pytest.skip(kind.absent)
    with kind(tmp_path_factory.mktemp(kind.scheme)) as server:
        yield server


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    yield from _serve(Azurite, tmp_path_factory)


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    yield from _serve(GcsEmulator, tmp_path_factory)


def _connect(server, monkeypatch):
    link = Link(server)
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_", "GCE_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in server.environment(link.port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    yield link
    link.close()


@pytest.fixture
def azure_link(azure_server, monkeypatch):
    yield from _connect(azure_server, monkeypatch)


@pytest.fixture
def gcs_link(gcs_server, monkeypatch):
    yield from _connect(gcs_server, monkeypatch)


@pytest.fixture
def azure_url(azure_server, azure_link):
    return azure_server.new_url()


@pytest.fixture
def gcs_url(gcs_server, gcs_link):
    return gcs_server.new_url()
