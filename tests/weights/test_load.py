import copy
import logging
import pickle
import re
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

import distckpt
from distckpt import CheckpointError, StateMismatchError, load_weights, match_suffixes
from tests.weights.models import assert_same, net, train

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def file(tmp_path):
    def write(value, name="weights.pth"):
        torch.save(value.state_dict() if isinstance(value, nn.Module) else value, tmp_path / name)
        return tmp_path / name

    return write


def named(**children):
    return nn.Sequential(OrderedDict(children))


def test_the_report_has_what_was_loaded_and_what_else_the_file_holds(file):
    model, state = net(0), {**net(1).state_dict(), "pixel_mean": torch.ones(3)}
    path = file({"model": state, "meta": {"epoch": 9, "best": torch.tensor(0.5)}, "unknown": range(3)})
    rng = torch.get_rng_state()
    report = load_weights(model, path, ignore="pixel_*")
    assert torch.equal(torch.get_rng_state(), rng)
    assert_same(model, net(1))
    assert (report.loaded, report.missing, report.unexpected) == (list(model.state_dict()), [], [])
    torch.testing.assert_close(
        dict(report.extras), {"meta": {"epoch": 9, "best": torch.tensor(0.5)}, "pixel_mean": torch.ones(3)}
    )


def test_strict_changes_nothing_and_lenient_loads_what_fits(file, caplog):
    state = {**net(1, classes=7).state_dict(), "aux.weight": torch.ones(1), "aux.bias": torch.ones(1)}
    del state["backbone.fc.bias"]
    model, path = net(0), file(state)
    with pytest.raises(StateMismatchError, match=r"(?s)backbone\.fc\.bias.*aux.*head\.weight"):
        load_weights(model, path)
    assert_same(model, net(0))
    with caplog.at_level(logging.WARNING, "distckpt"):
        report = load_weights(model, path, strict=False)
    assert str(report).splitlines() == [
        "loaded         6  backbone.* (6)",
        "missing        1  backbone.fc.bias",
        "unexpected     2  aux.{weight, bias}",
        "mismatched     2  head.weight: (7, 5) in the file, (3, 5) in the model",
        "                  head.bias: (7,) in the file, (3,) in the model",
    ]
    assert str(report) in caplog.text
    assert_same(model, net(0).state_dict() | {name: state[name] for name in report.loaded})


def test_a_long_report_stays_short(file):
    model = named(first=nn.Linear(1, 1), layers=nn.Sequential(*(nn.Linear(1, 1) for _ in range(50))))
    report = load_weights(model, file(named(first=nn.Linear(1, 1))), strict=False)
    assert str(report).splitlines()[1:] == ["missing      100  layers.*.{weight, bias}"]


def test_matching_nothing_is_an_error_that_suggests_the_fix(file):
    with pytest.raises(StateMismatchError, match="prefix='backbone'"):
        load_weights(net().backbone, file(net()), strict=False)
    with pytest.raises(StateMismatchError, match=r"'backbone'.*match_suffixes"):
        load_weights(net(), file(net().backbone), strict=False)


def test_a_prefix_is_a_whole_name(file):
    source, layer = named(conv2d=nn.Linear(2, 2), conv2d_2=nn.Linear(2, 2)), nn.Linear(2, 2)
    path = file(nn.DataParallel(source))
    for prefix in "conv2d", "conv2d.", "module.conv2d":
        load_weights(layer, path, prefix=prefix)
        assert_same(layer, source.conv2d)
    with pytest.raises(StateMismatchError, match="conv2d_2"):
        load_weights(layer, path, prefix="conv", strict=False)


def test_rename_applies_in_order_and_refuses_collisions(file):
    model, path = named(trunk=net(0).backbone, fc=nn.Linear(5, 3)), file(nn.DataParallel(net(1)))
    load_weights(model, path, rename=[("^backbone", "body"), ("^body", "trunk"), (r"^head\.", "fc.")])
    assert_same(model, named(trunk=net(1).backbone, fc=net(1).head))
    with pytest.raises(StateMismatchError, match="collide"):
        load_weights(model, path, rename=[("bias", "weight")])
    for bad in [("(", "")], ("ab", "cd"), "ab":
        with pytest.raises(CheckpointError, match="pairs"):
            load_weights(model, path, rename=bad)


def test_a_transform_gets_real_tensors(file):
    layer, source = nn.Linear(2, 3), nn.Linear(3, 2)
    path = file({"kernel": source.weight})
    load_weights(layer, path, transform=lambda state: {"weight": state["kernel"].t()}, ignore=["bias"])
    assert torch.equal(layer.weight, source.weight.t())
    with pytest.raises(CheckpointError, match="must return"):
        load_weights(layer, path, transform=lambda state: None)


def test_match_suffixes_takes_the_longest_and_refuses_to_guess(file):
    def trunk():
        return named(conv1=nn.Linear(2, 2), layer1=named(conv1=nn.Linear(2, 2)))

    source, model = trunk(), named(body=trunk(), myconv1=nn.Linear(2, 2))
    report = load_weights(nn.DataParallel(model), file(source), transform=match_suffixes(model), strict=False)
    assert_same(model.body, source)
    assert report.missing == ["myconv1.weight", "myconv1.bias"]
    twins = named(left=trunk(), right=trunk())
    with pytest.raises(StateMismatchError, match=r"left\.conv1\.bias, right\.conv1\.bias"):
        load_weights(twins, file(source), transform=match_suffixes(twins))


class Holder:
    def __init__(self, held):
        self.held = held


class Shell(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core = core


def deeply_wrapped(model):
    return torch.compile(
        nn.DataParallel(named(backbone=checkpoint_wrapper(torch.compile(model.backbone)), head=model.head))
    )


WRAPPERS = [
    lambda model: model,
    deeply_wrapped,
    lambda model: named(backbone=nn.DataParallel(model.backbone), head=Shell(model.head)),
]


@pytest.mark.parametrize("in_file", WRAPPERS)
@pytest.mark.parametrize("in_model", [*WRAPPERS, lambda model: Holder(Shell(model))])
def test_wrappers_are_seen_through_on_both_sides(file, in_file, in_model):
    distckpt.register_wrapper(Holder, "held")
    distckpt.register_wrapper(Shell, "core")
    model = net(0)
    load_weights(in_model(model), file(in_file(net(1))))
    assert_same(model, net(1))


@pytest.mark.parametrize("wrap", [AveragedModel, lambda model: named(module=model)])
def test_a_child_that_is_really_named_module_keeps_its_name(file, wrap):
    model = wrap(net(0))
    load_weights(model, file(nn.DataParallel(wrap(net(1)))))
    assert_same(model, wrap(net(1)))


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        self.seen = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *args)


class VersionedBox(nn.Sequential):
    _version = 5

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        self.seen = metadata.get("version")


@pytest.mark.parametrize(
    "options",
    [
        lambda model: {"prefix": "old", "rename": [("^", "new.")]},
        lambda model: {"rename": {"^old": "new"}},
        lambda model: {"prefix": "old", "transform": match_suffixes(model)},
        lambda model: {"transform": lambda state: {"new" + name[3:]: value * 2 for name, value in state.items()}},
        lambda model: {"transform": lambda state: {"new" + name[3:]: state[name] for name in reversed(state)}},
    ],
)
def test_saved_versions_follow_every_renaming(file, options):
    model = named(new=VersionedBox(Versioned(2, 2), nn.Linear(2, 2)))
    source = nn.DataParallel(named(old=VersionedBox(torch.compile(Versioned(2, 2)), nn.Linear(2, 2))))
    load_weights(model, file(source), **options(model))
    assert (model.new.seen, model.new[0].seen) == (5, 7)


def test_saved_versions_pass_through_a_registered_wrapper(file):
    distckpt.register_wrapper(Shell, "core")
    model = named(box=VersionedBox(Versioned(2, 2)))
    load_weights(model, file(named(box=VersionedBox(Shell(Versioned(2, 2))))))
    assert (model.box.seen, model.box[0].seen) == (5, 7)


class Upgrades(nn.Linear):
    """Version 1 called its weight `kernel`, and stored its bias at half the length."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"] = state.pop(prefix + "kernel")
            state[prefix + "bias"] = state[prefix + "bias"].repeat(2)
        super()._load_from_state_dict(state, prefix, metadata, *args)


def test_a_module_may_upgrade_an_old_file_even_when_strict(file):
    model, state = named(layer=Upgrades(3, 2)), {"layer.kernel": torch.randn(2, 3), "layer.bias": torch.ones(1)}
    before = copy.deepcopy(model)
    with pytest.raises(StateMismatchError, match="stray"):
        load_weights(model, file({**state, "layer.stray": torch.ones(1)}))
    assert_same(model, before)
    assert load_weights(model, file(state)).loaded == ["layer.weight", "layer.bias"]
    assert_same(model.layer, {"weight": state["layer.kernel"], "bias": torch.ones(2)})


def test_torchs_own_upgrades_apply(file):
    old, model = nn.utils.weight_norm(nn.Linear(2, 3)), nn.utils.parametrizations.weight_norm(nn.Linear(2, 3))
    load_weights(model, file(old))
    torch.testing.assert_close(model.weight, old.weight)
    state = {name: value for name, value in net(1).state_dict().items() if "num_batches" not in name}
    assert load_weights(net(0), file(state)).loaded == list(state)


def test_pycls_files_lose_their_batch_counts(file):
    model = net(0)
    load_weights(model, file({"model_state": net(1).state_dict(), "epoch": 3}, "RegNet.pyth"))
    assert_same(model, net(1).state_dict() | {"backbone.bn.num_batches_tracked": torch.tensor(1)})


def test_clip_archives_load_without_their_settings(tmp_path):
    def clip():
        model = nn.ModuleDict({"visual": named(conv1=nn.Linear(2, 2))})
        model.text_projection = nn.Parameter(torch.randn(2, 2))
        return model

    source, model = clip(), clip()
    expected = source.state_dict()
    for name in "input_resolution", "context_length", "vocab_size":
        source.register_buffer(name, torch.tensor(77))
    torch.jit.script(source.half()).save(tmp_path / "ViT-B-32.pt")
    assert load_weights(model, tmp_path / "ViT-B-32.pt").extras["context_length"] == 77
    assert_same(model, {name: value.half().float() for name, value in expected.items()})


def test_the_manuals_caffe2_rules_give_torchvisions_names(tmp_path):
    page = (Path(__file__).parents[2] / "docs/weights.md").read_text()
    rules = eval(re.search(r"CAFFE2_RESNET = (\[.*?\n\])", page, re.S)[1])

    def resnet():
        block = {f"conv{n}": nn.Conv2d(2, 2, 1, bias=False) for n in (1, 2, 3)}
        block |= {f"bn{n}": nn.BatchNorm2d(2) for n in (1, 2, 3)}
        block["downsample"] = nn.Sequential(nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2))
        stem = {"conv1": nn.Conv2d(3, 2, 1, bias=False), "bn1": nn.BatchNorm2d(2)}
        return named(**stem, layer1=nn.Sequential(named(**block)), fc=nn.Linear(2, 4))

    source, model = resnet(), resnet()
    for parameter in source.parameters():
        nn.init.normal_(parameter)
    block = source.layer1[0]
    blobs = {"conv1_w": source.conv1.weight, "res_conv1_bn_s": source.bn1.weight, "res_conv1_bn_b": source.bn1.bias}
    blobs |= {"fc1000_w": source.fc.weight, "fc1000_b": source.fc.bias, "fc1000_b_momentum": source.fc.bias}
    branches = {"1": block.downsample, "2a": block[0::3], "2b": block[1:5:3], "2c": block[2::3]}
    for branch, (conv, norm, *_) in branches.items():
        name = f"res2_0_branch{branch}"
        blobs |= {f"{name}_w": conv.weight, f"{name}_bn_s": norm.weight, f"{name}_bn_b": norm.bias}
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps({name: blob.detach().numpy() for name, blob in blobs.items()}, 2))
    load_weights(model, tmp_path / "R-50.pkl", rename=rules, ignore=["*.running_*"])
    assert_same(model, source)


def test_tied_weights_that_were_stored_once_are_not_missing(tmp_path):
    model = named(embed=nn.Embedding(3, 2), out=nn.Linear(2, 3, bias=False))
    model.out.weight = model.embed.weight
    save_file({"out.weight": torch.ones(3, 2)}, tmp_path / "a")
    assert load_weights(model, tmp_path / "a").loaded == ["embed.weight", "out.weight"]
    assert model.out.weight is model.embed.weight and model.embed.weight.eq(1).all()


class Counts(nn.Module):
    def __init__(self, seen, table=None):
        super().__init__()
        self.seen = seen
        self.register_buffer("table", table)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_none_buffers_lazy_parameters_and_extra_state_come_from_the_file(file):
    source = named(counts=Counts({"ids": torch.arange(3), "n": 2}, torch.arange(4)), fc=nn.Linear(6, 2))
    model, path = named(counts=Counts({}), fc=nn.LazyLinear(2)), file(source)
    with pytest.raises(StateMismatchError):
        load_weights(model, path, rename=[("bias", "b")])
    assert model.counts.table is None and model.fc.has_uninitialized_params()
    load_weights(model, path)
    assert_same(model, source)


def test_what_cannot_be_loaded_is_refused_first(file):
    with pytest.raises(CheckpointError, match="to_empty"):
        load_weights(net().to("meta"), file(net()))
    with pytest.raises(CheckpointError, match=r"nn\.Module"):
        load_weights(net().state_dict(), file(net()))
    model = net(0)
    with pytest.raises(CheckpointError, match="does not rebuild"):
        load_weights(model, file(net(1).state_dict() | {"head.bias": torch.ones(3).to_sparse()}))
    assert_same(model, net(0))


def test_a_failure_midway_says_that_the_model_is_partly_loaded(file):
    model = net(0)
    model.head.register_load_state_dict_post_hook(lambda module, keys: 1 / 0)
    with pytest.raises(CheckpointError, match=r"(?s)ZeroDivisionError.*partly loaded"):
        load_weights(model, file(net(1)))


def test_distckpt_runs_and_steps(tmp_path):
    model = net(1)
    state = {"student": model, "optimizer": torch.optim.Adam(model.parameters()), "progress": {"epoch": 4}}
    train({"model": model, **state}, [0])
    model.load_state_dict(net(1).state_dict())
    with distckpt.CheckpointManager(tmp_path / "run", state) as manager:
        first = manager.save(1).result()
        model.load_state_dict(net(2).state_dict())
        manager.save(2)
    for source, seed in (first.path, 1), (tmp_path / "run", 2):
        assert load_weights(model, source).extras["progress"] == {"epoch": 4}
        assert_same(model, net(seed))
    assert_same(distckpt.weights.open_source(tmp_path / "run", step=1), net(1))


def test_observers_size_their_own_buffers_but_other_shapes_are_still_checked(file):
    def prepared(outputs):
        model = nn.Sequential(nn.Linear(4, outputs))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        return torch.ao.quantization.prepare_qat(model)

    source, model = prepared(3), prepared(3)
    source(torch.randn(5, 4))
    load_weights(model, file(source))
    assert_same(model, source)
    other = prepared(2)
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(StateMismatchError, match=r"mismatched +2"):
        load_weights(other, file(source))
    assert_same(other, before)


def swap(state):
    state["a.weight"], state["b.weight"] = state["b.weight"], state["a.weight"]
    return state


class Swaps(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(swap(dict(state)), strict)


@pytest.mark.parametrize(
    "hook",
    [
        lambda module, state, *_: swap(state) and None,
        lambda module, state, *_: state["a.weight"].tolist() and swap(state) and None,  # fails in the dry run
        lambda module, state, *_: state.update({"a.weight": state["a.weight"].t()}),
        None,
    ],
)
def test_code_that_changes_values_of_the_right_name_and_shape_works_as_in_torch(file, hook):
    def build():
        model = (nn.Sequential if hook else Swaps)(OrderedDict(a=nn.Linear(3, 3), b=nn.Linear(3, 3)))
        if hook:
            model.register_load_state_dict_pre_hook(hook)
        return model

    source, expected, model = build(), build(), build()
    expected.load_state_dict(source.state_dict())
    load_weights(model, file(source))
    assert_same(model, expected)


def test_a_change_in_place_is_not_made_twice_by_the_dry_run(file):
    def increment(module, state, *_):
        state["bias"].add_(1)

    model = nn.Linear(1, 1)
    model.register_load_state_dict_pre_hook(increment)
    load_weights(model, file({"bias": torch.ones(1)}), transform=dict, strict=False)
    assert model.bias.item() == 2


def test_tied_names_that_differ_in_the_file_end_as_in_torch(file):
    model = named(embed=nn.Embedding(3, 2), out=nn.Linear(2, 3, bias=False))
    model.out.weight = model.embed.weight
    expected, state = copy.deepcopy(model), {"out.weight": torch.ones(3, 2), "embed.weight": torch.zeros(3, 2)}
    expected.load_state_dict(state)
    load_weights(model, file(state))
    assert_same(model, expected)


def test_a_value_that_is_no_tensor_is_refused_before_anything_changes(file):
    model = net(0)
    with pytest.raises(StateMismatchError, match=r"head\.bias .* list, not a tensor"):
        load_weights(model, file(net(1).state_dict() | {"head.bias": [1.0, 2.0, 3.0]}))
    assert_same(model, net(0))


def test_parameters_stay_the_optimizers_when_the_file_was_once_loaded_with_assign(file):
    state, model = net(1).state_dict(), net(0)
    net(2).load_state_dict(state, assign=True)
    weight = model.head.weight
    load_weights(model, file(state))
    assert model.head.weight is weight


def test_a_scripted_model_takes_an_entry_that_is_named_by_number(file):
    model = torch.jit.script(net(0))
    load_weights(model, file([net(1).state_dict(), net(2).state_dict()]), entry=1, ignore=None)
    assert_same(model, net(2))
