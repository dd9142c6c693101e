"""What docs/architecture.md says that it takes to add a kind of entry, or knowledge of a library."""

import pytest
import torch
from torch import nn

import distckpt
from distckpt import libraries, load_checkpoint, save_checkpoint
from distckpt.libraries.base import Library
from distckpt.state.adapters import ADAPTERS
from distckpt.state.adapters.stateful import StatefulAdapter
from distckpt.state.kinds import set_adapters


class Counter:
    def __init__(self, count):
        self.count, self.sums = count, torch.full((3,), float(count))

    def get_state(self):
        return {"count": self.count, "sums": self.sums}

    def set_state(self, state):
        self.count, self.sums = state["count"], state["sums"]


class GetStateAdapter(StatefulAdapter):
    def matches(self, obj):
        return isinstance(obj, Counter)

    def get_state(self, obj):
        return obj.get_state()

    def set_state(self, obj, state):
        obj.set_state(state)


@pytest.fixture
def adapter():
    set_adapters([GetStateAdapter(), *ADAPTERS])
    yield
    set_adapters(ADAPTERS)


def counters(count):
    return {"counter": Counter(count), "nested": {"inner": Counter(2 * count)}}


@pytest.mark.parametrize("source", ["distckpt", "torch.save"])
def test_a_new_kind_of_entry_is_restored_in_place_at_any_depth_and_from_any_source(tmp_path, adapter, source):
    if source == "distckpt":
        save_checkpoint(tmp_path / "saved", counters(5))
    else:
        torch.save(
            {"counter": Counter(5).get_state(), "nested": {"inner": Counter(10).get_state()}}, tmp_path / "saved"
        )
    state = counters(0)
    held = state["counter"], state["nested"]["inner"]
    load_checkpoint(tmp_path / "saved", state)
    assert [(each.count, each.sums.tolist()) for each in held] == [(5, [5.0] * 3), (10, [10.0] * 3)]
    assert state["nested"]["inner"] is held[1]


def test_a_new_kind_of_entry_is_not_replaced_by_a_plain_value(tmp_path, adapter):
    save_checkpoint(tmp_path, {"nested": {"inner": 3}})
    with pytest.raises(distckpt.StateMismatchError, match="nested/inner is a Counter here"):
        load_checkpoint(tmp_path, {"nested": {"inner": Counter(0)}})


class Meter(nn.Module):
    total = 0


class Meters(Library):
    name = "meters"
    classes = (f"{__name__}.Meter",)

    def running_state(self, view):
        return {path + "total": meter.total for path, meter in view.modules.items() if isinstance(meter, Meter)}

    def load_running_state(self, view, loaded):
        for path, meter in view.modules.items():
            if isinstance(meter, Meter):
                meter.total = loaded[path + "total"]


def test_a_new_library_is_asked_about_its_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "LIBRARIES", (*libraries.LIBRARIES, Meters()))
    saved, loaded = (nn.Sequential(nn.Identity(), Meter()) for _ in range(2))
    saved[1].total = 7
    save_checkpoint(tmp_path, {"model": saved})
    load_checkpoint(tmp_path, {"model": loaded})
    assert loaded[1].total == 7
