import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _quick_collections(quick_collections):
    """accelerate collects at each `train()`, and a module's own fixtures have imported more by now."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """As on the ranks: the order of a sum depends on the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
