"""Modules: names, ties, and everything that `load_state_dict` does."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import distckpt
from tests.state.common import problems, read, resume, save
from tests.support.training import assert_same, tiny_model


class Shell(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.core = inner


class Engine:
    def __init__(self, inner):
        self.network = inner


class Named(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.module, self._orig_mod = inner, nn.BatchNorm1d(2)


distckpt.register_wrapper(Shell, "core")
distckpt.register_wrapper(Engine, "network")
WRAPPERS = {
    "compile": lambda module: torch.compile(module, backend="eager"),
    "activation": checkpoint_wrapper,
    "parallel": nn.DataParallel,
    "registered": Shell,
    "all": lambda module: nn.DataParallel(Shell(torch.compile(checkpoint_wrapper(module), backend="eager"))),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_at_any_depth_come_and_go(tmp_path, wrap):
    def make(seed, wrap=lambda module: module):
        inner = tiny_model(seed)
        inner[0], inner[1] = wrap(inner[0]), wrap(inner[1])
        return wrap(Named(wrap(inner)))

    save(tmp_path / "wrapped", {"model": make(1, wrap)})
    assert_same(read(tmp_path / "wrapped", "model"), make(1).state_dict())
    assert read(tmp_path / "wrapped", "model")._metadata == make(1).state_dict()._metadata
    resume(tmp_path / "wrapped", {"model": (plain := make(2))})
    assert_same(plain.state_dict(), make(1).state_dict())
    save(tmp_path / "plain", {"model": plain})
    resume(tmp_path / "plain", {"model": Engine(wrapped := make(3, wrap))})
    assert_same(wrapped.state_dict(), make(1, wrap).state_dict())


def pair(seed, tie=lambda weight: weight):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    model[1].weight = tie(model[0].weight)
    return model


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path, path_taken):
    saved = pair(1)
    info = save(tmp_path, {"alias": saved[0].weight, "model": saved})
    assert info.nbytes < 1.2 * saved[0].weight.nbytes
    model = pair(2)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    resume(tmp_path, {"model": model})
    assert model[1].weight is model[0].weight and addresses == [p.data_ptr() for p in model.parameters()]
    assert_same(model.state_dict(), saved.state_dict())
    weights = read(tmp_path, "model")
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()


def test_a_tie_can_be_undone_but_not_made(tmp_path):
    def untie(weight):
        return nn.Parameter(weight + 1)

    save(tmp_path / "tied", {"model": pair(1)})
    resume(tmp_path / "tied", {"model": (model := pair(2, untie))})
    assert_same(model.state_dict(), pair(1).state_dict())
    save(tmp_path / "untied", {"model": pair(1, untie)})
    with pytest.raises(distckpt.StateMismatchError, match=r"1\.weight is tied to model/0\.weight here"):
        resume(tmp_path / "untied", {"model": pair(2)})


@pytest.mark.parametrize("view", [torch.t, torch.flatten, lambda weight: weight[:9]], ids=["t", "flat", "rows"])
def test_a_parameter_may_be_a_view_of_another(tmp_path, view):
    def tie(weight):
        return nn.Parameter(view(weight.data))

    save(tmp_path, {"model": pair(1, tie)})
    resume(tmp_path, {"model": (model := pair(2, tie))})
    assert_same(model.state_dict(), pair(1, tie).state_dict())
    assert model[1].weight.data_ptr() == model[0].weight.data_ptr()


def test_lazy_layers_take_their_shapes_from_the_checkpoint(tmp_path):
    def make():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(state):
        state["model"][:2](torch.randn(4, 5)).square().sum().backward()  # the last layer stays uninitialised
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return state["model"][:2].state_dict(), state["optimizer"].state_dict()

    step(saved := make())
    save(tmp_path, saved)
    expected = step(saved)
    resume(tmp_path, state := make())
    assert_same(step(state), expected)
    assert state["model"][2].has_uninitialized_params()
    state["model"](torch.randn(4, 5))
    with pytest.raises(distckpt.StateMismatchError, match=r"2\.weight has values here"):
        resume(tmp_path, state)


class Extra(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("extra", [{"seen": [1, 2], "table": torch.ones(3)}, torch.ones(5, dtype=torch.uint8), None])
def test_extra_state_may_have_any_form(tmp_path, extra):
    saved, model = Extra(2, 2), Extra(2, 2)
    saved.extra, model.extra = extra, torch.zeros(1)
    save(tmp_path, {"model": nn.Sequential(checkpoint_wrapper(saved))})
    resume(tmp_path, {"model": nn.Sequential(model)})
    assert_same(model.extra, extra)


def test_hooks_run_on_saving_and_loading(tmp_path):
    def make(seed):
        def pack(module, state, prefix, _):
            state[f"{prefix}packed"] = state.pop(f"{prefix}weight") * 2

        def unpack(module, state, prefix, *_):
            state[f"{prefix}weight"] = state.pop(f"{prefix}packed") / 2

        model = tiny_model(seed)
        model[0].register_state_dict_post_hook(pack)
        model[0].register_load_state_dict_pre_hook(unpack)
        model.register_load_state_dict_post_hook(lambda module, _: setattr(module, "seen", module[3].bias.clone()))
        return model

    save(tmp_path, {"model": make(1)})
    resume(tmp_path, {"model": (model := make(2))})
    assert_same([*model.parameters(), model.seen], [*make(1).parameters(), make(1)[3].bias.clone()])


def test_a_module_converts_the_state_of_its_older_version(tmp_path):
    class Newer(nn.Module):
        _version = 2

        def __init__(self):
            super().__init__()
            self.weight, self.shift = nn.Parameter(torch.zeros(2, 3)), nn.Parameter(torch.zeros(3))

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata["version"] < 2:
                state[f"{prefix}weight"] = state[f"{prefix}weight"].t()
                state[f"{prefix}shift"] = state.pop(f"{prefix}bias")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    save(tmp_path / "old", {"model": nn.Sequential(older := nn.Linear(2, 3))})
    for source, target in (("old", "new"), ("new", "newer")):
        newer = Newer()
        resume(tmp_path / source, {"model": nn.Sequential(checkpoint_wrapper(newer))})
        assert_same([newer.weight.data, newer.shift], [older.weight.data.t(), older.bias])
        save(tmp_path / target, {"model": nn.Sequential(checkpoint_wrapper(newer))})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.orthogonal,
        lambda layer: torch.ao.quantization.quantize_dynamic(nn.Sequential(layer)),
    ],
)
def test_layers_with_derived_weights(tmp_path, change):
    saved, model, batch = change(nn.Linear(4, 4)), change(nn.Linear(4, 4)), torch.randn(2, 4)
    saved(batch)
    save(tmp_path, {"model": saved})
    resume(tmp_path, {"model": model})
    assert_same(model(batch), saved(batch))


def test_another_dtype_is_converted(tmp_path, caplog):
    caplog.set_level("INFO", "distckpt")
    save(tmp_path, {"model": tiny_model(1)})
    resume(tmp_path, {"model": (model := tiny_model(2).bfloat16())})
    assert_same(model.state_dict(), tiny_model(1).bfloat16().state_dict())
    assert "model: converting float32 to bfloat16" in caplog.messages


def test_a_model_with_no_memory_is_refused(tmp_path):
    save(tmp_path, {"model": nn.Linear(2, 2, bias=False)})
    with pytest.raises(distckpt.StateMismatchError) as error:
        resume(tmp_path, {"model": nn.Linear(2, 2, bias=False, device="meta")})
    assert problems(error) == [
        "model/weight is on the meta device: build the model with real memory, or call to_empty()"
    ]


def test_a_load_that_fails_in_the_module_forbids_saving(tmp_path):
    save(tmp_path, {"model": tiny_model()})
    model = tiny_model(1)
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with distckpt.CheckpointManager(tmp_path, {"model": model}) as manager:
        with pytest.raises(distckpt.CheckpointError, match=r"(?s)ZeroDivisionError.*undefined"):
            manager.resume()
        with pytest.raises(distckpt.CheckpointError, match="undefined"):
            manager.save(2)
