"""A checkpoint goes from any stage and number of ranks to any other, and to and from plain PyTorch."""

import deepspeed
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import distckpt
from distckpt import CheckpointManager, Trainable
from distckpt.integrations.deepspeed import state_of
from distckpt.publish import export
from tests.frameworks.deepspeed.support import (
    Net,
    build,
    config_of,
    groups_of,
    join,
    schedule,
    step,
    whole_state,
    working_weights,
)
from tests.support.ranks import run_ranks

SOURCES = ("z2-bf16", "z3-bf16", "ddp")
TARGETS = ("z1-fp32", "z2-bf16-offload", "z3-bf16-init-gas2", "ddp", "fsdp2")


def plain_state(kind, seed):
    """Its optimizer also lists the frozen layer, as that of most scripts does."""
    torch.manual_seed(seed)
    model = Net()
    if kind == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    groups = groups_of(model)
    groups[0]["params"] += model.frozen.parameters()
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    wrapped = DistributedDataParallel(model) if kind == "ddp" else model
    return {"model": wrapped, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def plain_step(state):
    state["model"](torch.randint(37, (4, 6))).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def whole_plain_state(state):
    model = getattr(state["model"], "module", state["model"])
    found = dict(model.named_buffers()) | dict(model.named_parameters())
    for name, parameter in model.named_parameters():
        moments = state["optimizer"].state.get(parameter, {})
        found |= {f"{name}/{key}": moments[key] for key in moments if key != "step"}
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).detach().clone()
        for name, each in found.items()
    }


def job(name, seed):
    """Its state, and functions that take a step and that give the whole state."""
    if name.startswith("z"):
        engine = build(name, seed)
        batches = range(engine.gradient_accumulation_steps())
        return state_of(engine), lambda: [step(engine) for _ in batches], lambda: whole_state(engine)
    state = plain_state(name, seed)
    return state, lambda: plain_step(state), lambda: whole_plain_state(state)


def saved(rank, folder):
    found = {}
    for name in SOURCES:
        state, train, whole = job(name, 0)
        for _ in range(3):
            train()
        with CheckpointManager(folder / name, state) as manager:
            manager.save(3)
        found[name] = whole()
    return found


def resumed(rank, folder):
    found = {}
    for source in SOURCES:
        for target in TARGETS:
            state, train, whole = job(target, 1)
            with CheckpointManager(folder / source, state) as manager:
                assert manager.resume() == 3
            loaded = whole()
            train()
            counts = {int(each["step"]) for each in state["optimizer"].state.values()}
            found[source, target] = loaded, counts, state["optimizer"].param_groups[0]["lr"]
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return folder, run_ranks(2, saved, folder)[0]


@pytest.fixture(scope="module")
def on_three_ranks(runs):
    return run_ranks(3, resumed, runs[0], timeout=280)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", SOURCES)
def test_any_layout_resumes_any_other(runs, on_three_ranks, source, target):
    for loaded, counts, rate in (each[source, target] for each in on_three_ranks):
        expected = runs[1][source]
        assert loaded.keys() == expected.keys()
        for name, values in loaded.items():
            assert values.dtype != torch.bfloat16 or name.startswith("frozen")
            assert torch.equal(values, expected[name].to(values.dtype)), name
        assert counts == {4}
        assert rate == pytest.approx(1e-2 * 0.7**2)


@pytest.mark.parametrize("source", SOURCES[:2])
def test_export_gives_the_master_weights(runs, source, tmp_path):
    export(runs[0] / source, tmp_path / "out")
    weights = load_file(tmp_path / "out" / "model.safetensors")
    assert weights["mlp.0.weight"].dtype == torch.float32
    assert weights.keys() >= {name for name in runs[1][source] if "/" not in name}
    assert all(
        torch.equal(values, runs[1][source][name.replace("head", "embedding")]) for name, values in weights.items()
    )


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 30, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=37, tie_word_embeddings=True, **sizes))


def parts_of_models(rank, folder):
    found = {}
    engine = build("z3-bf16", model=llama)
    tokens = torch.randint(37, (4, 6))
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    distckpt.save_checkpoint(folder / "llama", state_of(engine))
    found["llama"] = working_weights(engine)

    for name in ("z2-bf16", "z3-bf16"):
        engine = build(name)
        step(engine)
        state = state_of(engine)
        distckpt.save_checkpoint(folder / name, state | {"model": Trainable(state["model"])})
        found[name] = working_weights(engine)
    for source, name in (("z2-bf16", "z3-bf16"), ("z3-bf16", "z2-bf16")):
        state = state_of(engine := build(name))
        distckpt.load_checkpoint(folder / source, state | {"model": Trainable(state["model"])})
        found[f"from {source}"] = working_weights(engine)
        state = state_of(build(name, seed=1))
        with pytest.raises(distckpt.StateMismatchError, match="frozen"):
            distckpt.load_checkpoint(folder / source, state | {"model": Trainable(state["model"])})

    for name in ("z0-bf16", "z2-bf16", "z3-bf16"):
        engine = build(name, seed=1, model=llama)
        distckpt.load_weights(state_of(engine)["model"], folder / "llama")
        found[f"llama in {name}"] = working_weights(engine)

    join()
    for name in ("z0-bf16", "z3-bf16"):
        reference = deepspeed.initialize(model=llama(), config=config_of(name))[0]
        reference(tokens)
        assert list(state_of(reference)) == ["model"]
        distckpt.load_checkpoint(folder / "llama", state_of(reference))
        found[f"llama in {name} without an optimizer"] = working_weights(reference)
    return found


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return folder, run_ranks(2, parts_of_models, folder)[0]


def test_an_export_loads_with_from_pretrained(parts, tmp_path):
    export(parts[0] / "llama", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter.bfloat16(), parts[1]["llama"][name])


@pytest.mark.parametrize(
    "where",
    ["in z0-bf16", "in z2-bf16", "in z3-bf16", "in z0-bf16 without an optimizer", "in z3-bf16 without an optimizer"],
)
def test_weights_alone_reach_the_forward_pass(parts, where):
    torch.testing.assert_close(parts[1][f"llama {where}"], parts[1]["llama"], rtol=0, atol=0)


@pytest.mark.parametrize("source", ["z2-bf16", "z3-bf16"])
def test_trainable_leaves_out_the_frozen_layer(parts, source):
    assert "frozen.weight" not in distckpt.open_checkpoint(parts[0] / source).read("model")
    torch.testing.assert_close(parts[1][f"from {source}"], parts[1][source], rtol=0, atol=0)
