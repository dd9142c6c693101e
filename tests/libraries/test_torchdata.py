"""The private names of torchdata that distckpt relies on."""

import pytest

from distckpt.libraries import libraries_of
from distckpt.values.encode import Encoder


@pytest.mark.parametrize("workers", [0, 1])
def test_the_position_of_a_stateful_dataloader_is_recognised(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(4), num_workers=workers)
    (library,) = libraries_of([loader])
    assert library.counts_own_batches({"loader": Encoder().value(loader.state_dict(), "loader")})
    assert not library.counts_own_batches({"loader": {"epoch": 1}})
