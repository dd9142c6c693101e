import pytest

from tests.format import samples


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    """The samples as today's code saves them."""
    folder = tmp_path_factory.mktemp("samples")
    samples.save_all(folder)
    return folder
