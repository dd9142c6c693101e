import pytest


@pytest.fixture(params=["host", "accelerator"])
def path_taken(request, monkeypatch):
    """Runs a test twice, the second time with CPU tensors on the path that those of any accelerator take."""
    if request.param == "accelerator":
        monkeypatch.setattr("distckpt.tensors.sharding.is_host_memory", lambda tensor: False)
