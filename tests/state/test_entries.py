"""The rows of the state table other than modules and optimizers, and the rules for entries."""

import collections
import copy
import logging
import random

import numpy as np
import pytest
import torch
from torch import nn

import distckpt
from tests.state.common import problems, read, resume, save
from tests.support.training import assert_same, contents, seed_everything, tiny_model, tiny_state, train_step


def draws():
    return torch.rand(2), np.random.randn(3), random.gauss(0, 1)


def test_a_resumed_run_continues_bit_for_bit(tmp_path, path_taken):
    state = tiny_state()
    for _ in range(3):
        train_step(state)
    save(tmp_path, state, 3)
    for _ in range(3):
        train_step(state)
    again = tiny_state(seed=1)
    assert resume(tmp_path, again) == 3
    for _ in range(3):
        train_step(again)
    assert_same(contents(again), contents(state))


def test_a_checkpoint_holds_the_moment_of_the_call(tmp_path, path_taken):
    state = tiny_state() | {"big": torch.ones(4 << 20), "array": np.ones(1 << 20)}
    train_step(state)
    expected = contents(state)
    with distckpt.CheckpointManager(tmp_path, state) as manager:
        manager.save(1)
        state["array"][:] = state["big"][-1] = 0
        state["scheduler"].base_lrs[0] = 5.0
        train_step(state)
    again = tiny_state(1) | {"big": torch.zeros(4 << 20), "array": np.zeros(1 << 20)}
    resume(tmp_path, again)
    assert_same(contents(again), expected)


def test_a_run_with_the_manager_equals_one_without(tmp_path):
    class Fidget:
        def state_dict(self):
            return {} if manager.restored or state["progress"]["losses"] else {"drawn": draws()}

        def load_state_dict(self, state):
            pass

    seed_everything(0)
    plain = tiny_state()
    for _ in range(3):
        train_step(plain)
    expected = contents(plain), draws()
    seed_everything(0)
    state = tiny_state()
    with distckpt.CheckpointManager(tmp_path, state | {"fidget": Fidget()}) as manager:
        manager.resume()
        for step in (1, 2, 3):
            train_step(state)
            manager.save(step)
            manager.peek("rng")
    assert_same((contents(state), draws()), expected)


def test_tensors_arrays_and_generators_are_restored_in_place(tmp_path, path_taken):
    def make(seed):
        return {
            "tensor": torch.full((2, 3), seed).t(),
            "parameter": nn.Parameter(torch.tensor(seed / 3)),
            "array": np.full((2, 3), seed, ">i2"),
            "strided": np.full((4, 3), seed / 7)[::2].T,
            "torch": torch.Generator().manual_seed(seed),
            "python": random.Random(seed),
            "legacy": np.random.RandomState(seed),
            **{name: np.random.Generator(getattr(np.random, name)(seed)) for name in ("PCG64", "MT19937", "Philox")},
        }

    def use(state):
        tensors, numpy = list(state.values())[:4], list(state.values())[6:]
        drawn = [torch.rand(2, generator=state["torch"]), state["python"].gauss(0, 1), draws()]
        return tensors, drawn, [generator.standard_normal(3) for generator in numpy]

    state, nested = make(1), make(2)
    use(state), use(nested)
    save(tmp_path, state | {"nested": [nested]})
    expected = use(state), use(nested)
    state, nested = make(3), make(4)
    resume(tmp_path, state | {"nested": [dict(nested)]})
    assert_same((use(state), use(nested)), expected)


def test_saved_items_overwrite_and_new_keys_keep_their_values(tmp_path):
    saved = {"best": 0.5, "losses": [1.0], "inner": {"a": 1}, "grown": torch.ones(3), "gone": None, "old": (1,)}
    saved |= {"window": collections.deque([1, 2], 2), "seen": {3}}
    save(tmp_path, {"progress": saved})
    live = {"new": 7, "best": None, "losses": [0, 0], "inner": {"b": 2}, "grown": torch.zeros(0), "gone": torch.ones(1)}
    live |= {"window": collections.deque([9], 2), "seen": {9}}
    held = dict(live)
    resume(tmp_path, {"progress": live})
    assert_same(live, saved | {"inner": {"a": 1, "b": 2}, "new": 7})
    assert all(live[key] is held[key] for key in ("losses", "inner", "window", "seen"))
    assert live["window"].maxlen == 2


def test_one_placeholder_under_two_keys_takes_two_values(tmp_path):
    saved = {"a": torch.ones(2), "b": torch.zeros(2), "c": [1], "d": [2], "e": np.ones(2), "f": np.zeros(2)}
    save(tmp_path, {"progress": saved})
    live = dict.fromkeys("ab", torch.empty(2)) | {"c": (one := []), "d": one} | dict.fromkeys("ef", np.empty(2))
    resume(tmp_path, {"progress": live})
    assert_same(live, saved)


@pytest.mark.parametrize("skip", [[], ["parts"]])
def test_best_weights_that_start_as_references_to_the_model_do_not_overwrite_it(tmp_path, skip):
    def make(model, source):
        weight = source[0].weight.detach()
        return {"best": {"all": source.state_dict(), "flat": weight.view(-1), "np": weight.numpy()}, "parts": [model]}

    saved = make(tiny_model(1), tiny_model(2))
    save(tmp_path, saved)
    state = make(model := tiny_model(3), model)
    resume(tmp_path, state, skip=skip)
    assert_same(state["best"], saved["best"])
    assert_same(model.state_dict(), tiny_model(3 if skip else 1).state_dict())


def test_a_dict_keyed_by_parameters_keeps_its_keys(tmp_path):
    def make(seed):
        model = tiny_model(seed)
        return {"shadow": {parameter: parameter.detach() * 2 for parameter in model.parameters()}, "model": model}

    save(tmp_path, saved := make(1))
    resume(tmp_path, state := make(2))
    assert list(map(id, state["shadow"])) == list(map(id, state["model"].parameters()))
    assert_same(list(state["shadow"].values()), list(saved["shadow"].values()))


def test_an_object_is_rebuilt_from_the_checkpoint_and_not_from_its_present_state(tmp_path):
    class Replay:
        def __init__(self, **state):
            self.state = state

        def state_dict(self):
            return {"first": self.state["items"][0], **self.state}

        def load_state_dict(self, state):
            self.state = state

    saved = Replay(items=[torch.ones(3, dtype=torch.int8)], later=1)
    save(tmp_path, {"replay": saved})
    for fresh in (Replay(items=[torch.zeros(5), 2], other=0), Replay(items=[])):
        resume(tmp_path, {"replay": fresh})
        assert_same(fresh.state, saved.state_dict())


def test_none_is_ignored(tmp_path):
    save(tmp_path, {"scaler": None, "model": tiny_model()})
    assert distckpt.open_checkpoint(tmp_path).entries == ["model", "rng"]
    assert resume(tmp_path, {"scaler": None, "model": None}) == 1


@pytest.mark.parametrize(
    ("state", "fix"),
    [
        ({"step": 3}, "put it in a dict"),
        ({"step": distckpt.PerRank(3)}, "put it in a dict"),
        ({"models": (nn.ReLU(),)}, "put it in a list"),
        ({"rng": {}}, "reserved"),
        (nn.ReLU(), "must map names"),
    ],
)
def test_an_entry_that_cannot_be_restored_is_refused_at_once(tmp_path, state, fix):
    with pytest.raises(distckpt.CheckpointError, match=fix):
        distckpt.CheckpointManager(tmp_path, state)


def test_skipped_entries_stay_as_they_are(tmp_path):
    saved = tiny_state()
    train_step(saved)
    save(tmp_path, saved)
    state = tiny_state(1)
    expected = contents(state) | {"model": contents(saved)["model"], "progress": saved["progress"]}
    seed_everything(5)
    resume(tmp_path, state, skip=["optimizer", "scheduler", "rng"])
    found = draws()
    seed_everything(5)
    assert_same((contents(state), found), (expected, draws()))


def test_an_entry_that_the_state_lacks_is_logged_and_left(tmp_path, caplog):
    save(tmp_path, saved := tiny_state())
    with caplog.at_level(logging.INFO, "distckpt"):
        resume(tmp_path, {"model": (model := tiny_model(1))})
    assert_same(model.state_dict(), saved["model"].state_dict())
    assert "['optimizer', 'scheduler', 'progress'], which the state lacks" in caplog.text


def test_one_error_lists_every_mismatch_before_anything_changes(tmp_path):
    saved = tiny_state() | {"table": torch.ones(2), "array": np.ones(2), "parts": [nn.ReLU()], "kind": nn.ReLU()}
    saved["model"].extra = nn.Parameter(torch.ones(1))
    train_step(saved)
    save(tmp_path, saved)
    state = tiny_state(1) | {"table": torch.zeros(3), "array": np.zeros(3), "parts": [], "kind": {}, "ema": {}}
    state["model"][3] = nn.Linear(8, 5, bias=False)
    state["model"].append(nn.PReLU())
    before, generator = contents(state), torch.get_rng_state()
    with distckpt.CheckpointManager(tmp_path, state) as manager:
        with pytest.raises(distckpt.StateMismatchError) as error:
            manager.resume()
        assert_same((contents(state), torch.get_rng_state()), (before, generator))
        assert set(problems(error)) >= {
            "model/3.weight has the shape (5, 8) here and (3, 8) in the checkpoint",
            "model/4.weight is not in the checkpoint",
            "model/3.bias is in the checkpoint, but not here",
            "model/extra is in the checkpoint, but not here",
            "table has the shape (3,) here and (2,) in the checkpoint",
            "array is an array of float64 (3,) here and of float64 (2,) in the checkpoint",
            "parts has 0 items here and 1 in the checkpoint",
            "kind is a dict here, but was saved from a module",
        }
        advice = ["array", "ema", "kind", "model", "optimizer", "parts", "table"]
        assert "'ema' is not in the checkpoint" in str(error.value) and f"skip={advice}" in str(error.value)
        assert manager.resume(skip=advice) == 1


def test_peek_comes_before_the_model_is_built(tmp_path):
    def start(width):
        state = {}
        with distckpt.CheckpointManager(tmp_path, state) as manager:
            config = manager.peek("config", {"width": width})
            state |= {"config": config, "model": tiny_model(width, config["width"])}
            manager.save(manager.resume() + 1)
            assert manager.peek("absent", 5) == 5
        return contents(state)

    assert_same(start(6), start(9))


def test_a_fork_loads_another_run_once_and_then_resumes_its_own(tmp_path):
    parent = tiny_state()
    with distckpt.CheckpointManager(tmp_path / "parent", parent) as manager:
        for step in (1, 2, 3):
            train_step(parent)
            manager.save(step)

    def start():
        state = tiny_state(1)
        with distckpt.CheckpointManager(tmp_path / "fork", state) as manager:
            step = manager.resume()
            if manager.restored is None:
                step = manager.load(tmp_path / "parent", step=1)
            train_step(state)
            manager.save(step + 1)
        return contents(state)

    start()
    assert_same(start(), contents(parent))
    assert [info.step for info in distckpt.list_checkpoints(tmp_path / "fork")] == [2, 3]


def test_reading_gives_what_torch_would_have_saved(tmp_path):
    state = tiny_state()
    train_step(state)
    save(tmp_path, state)
    assert_same(read(tmp_path, "model"), state["model"].state_dict())
    assert read(tmp_path, "model")._metadata == state["model"].state_dict()._metadata
    assert_same(read(tmp_path, "scheduler"), state["scheduler"].state_dict())
    other = copy.deepcopy(state)
    other["optimizer"].state.clear()
    other["optimizer"].load_state_dict(read(tmp_path, "optimizer"))
    assert_same(other["optimizer"].state_dict()["state"], state["optimizer"].state_dict()["state"])
