"""One Ray cluster for all tests."""

import pytest

from tests.frameworks.ray.cluster import IsolatedCluster


@pytest.fixture(scope="session")
def cluster():
    with IsolatedCluster() as cluster:
        yield cluster
