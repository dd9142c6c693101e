"""FullyShardedDataParallel (FSDP1). The oracles are the same job without distckpt, and FSDP's own gathering."""

import signal
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import distckpt
from tests.snapshots.jobs import Launcher, join_launcher
from tests.support.faults import die
from tests.support.ranks import run_ranks, try_ranks

exactly = partial(torch.testing.assert_close, rtol=0, atol=0)
BF16 = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, 7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 6))


class Net(nn.Module):
    """Its head is tied and its first block frozen. It has a buffer and extra state."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.head.weight = self.embedding.weight
        self.blocks = nn.Sequential(Block().requires_grad_(False), Block(), Block())
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))
        self.calls = 0

    def forward(self, tokens):
        self.seen += tokens.numel()
        self.calls += 1
        logits = self.head(self.blocks(self.embedding(tokens)))
        return nn.functional.cross_entropy(logits.float(), tokens.roll(1))

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


def fsdp(model, strategy="FULL_SHARD", **options):
    warnings.simplefilter("ignore")  # FSDP1 says at each call that it is deprecated
    if "HYBRID" in strategy:
        options["device_mesh"] = init_device_mesh("cpu", (2, dist.get_world_size() // 2))
    options.setdefault("auto_wrap_policy", ModuleWrapPolicy([Block]))
    return FSDP(model, sharding_strategy=ShardingStrategy[strategy], device_id=torch.device("cpu"), **options)


def checkpointed(model, **options):
    model = fsdp(model, **options)
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    return model


def offloaded(model, **options):
    torch.Tensor.pin_memory = torch.Tensor.clone  # these two need a GPU
    torch.cpu.Stream.synchronize = lambda _: None
    model = fsdp(model, cpu_offload=CPUOffload(offload_params=True), **options)
    model.register_forward_pre_hook(clear_offloaded_gradients)
    return model


def clear_offloaded_gradients(model, _):
    """Where it computes on the CPU too, FSDP takes the last step's for an accumulation."""
    for wrapper in FSDP.fsdp_modules(model):
        getattr(wrapper._flat_param, "_cpu_grad", torch.empty(0)).zero_()


def fsdp2(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


LAYOUTS = {
    "full": fsdp,
    "gradients only": partial(fsdp, strategy="SHARD_GRAD_OP"),
    "unsharded": partial(fsdp, strategy="NO_SHARD"),
    "bf16": partial(fsdp, mixed_precision=BF16),
    "unsharded bf16": partial(fsdp, strategy="NO_SHARD", mixed_precision=BF16),
    "offloaded": offloaded,
    "checkpointed": checkpointed,
    "a block ignored": lambda model, **options: fsdp(model, ignored_states=[model.blocks[0]], **options),
    "hybrid": partial(fsdp, strategy="HYBRID_SHARD"),
    "hybrid, gradients only": partial(fsdp, strategy="_HYBRID_SHARD_ZERO2"),
}
FLAT, ORIGINAL = fsdp, partial(fsdp, use_orig_params=True)


def job(wrap, seed=0, lr=0.01):
    model = wrap(Net(seed))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=lr)
    torch.manual_seed(100 * seed + dist.get_rank())
    return {"model": model, "optimizer": optimizer}


def backward(state):
    loss = state["model"](torch.randint(11, (5,)))
    loss.backward()
    return loss.item()


def train(state, steps):
    losses = []
    for _ in range(steps):
        losses.append(backward(state))
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return losses


def gathered(state):
    """The whole weights and moments by name, as torch gives them."""
    weights, optimizer = get_state_dict(*state.values(), options=StateDictOptions(full_state_dict=True))
    return {name: value.clone() for name, value in weights.items()}, optimizer["state"]


def resume_exactly(rank, root, names):
    for name in names:
        for original in (False, True):
            wrap, folder = partial(LAYOUTS[name], use_orig_params=original), root / f"{name}-{original}"
            oracle = job(wrap)
            losses = train(oracle, 4)

            state = job(wrap)
            with distckpt.CheckpointManager(folder, state) as manager:
                manager.resume()
                train(state, 2)
                manager.save(2)
                assert train(state, 2) == losses[2:], folder
                with torch.no_grad():  # after which the root keeps what it has gathered
                    state["model"](torch.arange(3))
                manager.resume(2)
                assert train(state, 2) == losses[2:], folder

            state = job(wrap, seed=1)
            assert distckpt.load_checkpoint(folder, state) == 2
            assert train(state, 2) == losses[2:], folder
            exactly(gathered(state), gathered(oracle))


@pytest.mark.parametrize(
    ("world", "names"),
    [
        pytest.param(2, list(LAYOUTS)[:2], id="plain"),
        pytest.param(2, list(LAYOUTS)[2:-2], id="options", marks=pytest.mark.slow),
        pytest.param(4, list(LAYOUTS)[-2:], id="hybrid", marks=pytest.mark.slow),
    ],
)
def test_a_rollback_and_a_resume_go_on_bit_for_bit(tmp_path, world, names):
    run_ranks(world, resume_exactly, tmp_path, names, timeout=250)


WRAPS = {"flat": FLAT, "original": ORIGINAL, "DDP": DistributedDataParallel, "FSDP2": fsdp2, "plain": lambda net: net}


def save_each(rank, root):
    saved = {}
    for name in ("flat", "original", "DDP", "FSDP2"):
        state = job(WRAPS[name])
        train(state, 2)
        distckpt.save_checkpoint(root / name, state)
        saved[name] = gathered(state)
    return saved


def load_each(rank, root, saved, pairs):
    for source, target in pairs:
        state = job(WRAPS[target], seed=1)
        distckpt.load_checkpoint(root / source, state)
        exactly(gathered(state), saved[source], msg=lambda text, pair=(source, target): f"{pair}: {text}")
        train(state, 1)


def test_any_layout_resumes_in_any_other_on_other_ranks(tmp_path):
    saved = run_ranks(2, save_each, tmp_path)[0]
    for name in ("flat", "original"):
        exactly(dict(distckpt.open_checkpoint(tmp_path / name).read("model")), saved[name][0])
    pairs = [("flat", "original"), ("original", "flat"), ("flat", "FSDP2"), ("original", "DDP")]
    run_ranks(3, load_each, tmp_path, saved, [*pairs, ("DDP", "flat"), ("FSDP2", "original")])
    run_ranks(1, load_each, tmp_path, saved, [("flat", "plain"), ("original", "original"), ("FSDP2", "flat")])


def fill(rank, root):
    for wrap in (FLAT, ORIGINAL):
        model, tokens = wrap(Net(seed=1)).eval(), torch.arange(5)
        with torch.no_grad():
            model(tokens)
            assert distckpt.load_weights(model, root / "weights.safetensors").is_complete
            assert model(tokens) == Net().eval()(tokens)
        distckpt.save_checkpoint(root / "run", {"model": model})

        outer = Net(seed=2)  # only a part of it is wrapped
        outer.blocks = wrap(outer.blocks)
        distckpt.load_weights(outer, root / "run")
        exactly(outer.state_dict(), model.state_dict())


def test_load_weights_fills_the_shards(tmp_path):
    weights = {name: value.clone() for name, value in Net().state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "weights.safetensors")
    run_ranks(2, fill, tmp_path)


def save_within_a_step(rank, root):
    cases = {"flat": (FLAT, True), "original": (ORIGINAL, True), "unsharded": (LAYOUTS["unsharded"], False)}
    for name, (wrap, is_synchronised) in cases.items():
        state = job(wrap)
        with distckpt.CheckpointManager(root / name, state, every=1) as manager:
            manager.resume()
            train(state, 1)
            assert manager.maybe_save(1)
            with nullcontext() if is_synchronised else state["model"].no_sync():
                backward(state)
            assert not manager.maybe_save(2)
            manager.save(3)
            losses = train(state, 2)
        resumed = job(wrap, seed=1)
        distckpt.load_checkpoint(root / name, resumed)
        assert train(resumed, 2) == losses, name
        exactly(gathered(resumed), gathered(state))

    for name, wrap in {"flat no_sync": FLAT, "original no_sync": ORIGINAL}.items():
        state, oracle = job(wrap), job(wrap)
        with distckpt.CheckpointManager(root / name, state, every=1) as manager:
            manager.resume()
            train(state, 1)
            assert manager.maybe_save(1)
            with state["model"].no_sync():
                backward(state)
            assert not manager.maybe_save(2)
            with pytest.raises(distckpt.CheckpointError, match="accumulation"):
                manager.save(2)
            assert manager.resume() == 1
            losses = train(state, 2)
        torch.manual_seed(rank)
        assert losses == train(oracle, 3)[1:], name


def test_a_save_within_a_step_waits_or_has_the_gradients_or_is_refused(tmp_path):
    run_ranks(2, save_within_a_step, tmp_path)


def use_the_rest(rank, root):
    for name, wrap in {"flat": FLAT, "original": ORIGINAL}.items():
        state = job(wrap)
        with distckpt.CheckpointManager(root / name, state, overlap=True) as manager:
            manager.resume()
            train(state, 2)
            expected = gathered(state)
            manager.save(2)
            train(state, 1)
            manager.wait()
            if rank == 1:
                [each for each in state["model"].parameters() if each.numel()][-1].data[0] = torch.nan
            manager.save(3)
            with pytest.raises(distckpt.DivergedError):
                manager.wait()

        state = job(wrap, seed=1, lr=0.5)
        with distckpt.CheckpointManager(root / name, state) as manager:
            assert manager.resume() == 2
        exactly(gathered(state), expected)
        assert state["optimizer"].param_groups[0]["lr"] == 0.5


def test_overlap_divergence_and_a_changed_rate_work_as_elsewhere(tmp_path):
    run_ranks(2, use_the_rest, tmp_path)


def refuse(rank, root):
    for wrap in (FLAT, ORIGINAL):
        model, optimizer = job(wrap).values()
        for state in ({"model": model.module}, {"model": model.module.head}, {"optimizer": optimizer}):
            with pytest.raises(distckpt.UnsupportedValueError, match="outermost FullyShardedDataParallel"):
                distckpt.save_checkpoint(root, state)
        with FSDP.summon_full_params(model), pytest.raises(distckpt.UnsupportedValueError, match="leave that block"):
            distckpt.save_checkpoint(root, {"model": model})
        with pytest.raises(distckpt.UnsupportedValueError, match="contiguous_format"):
            distckpt.save_checkpoint(root, {"model": wrap(nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last))})

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    cut = parallelize_module(nn.Linear(4, 4), mesh["tensor"], ColwiseParallel())
    with pytest.raises(distckpt.UnsupportedValueError, match="cut by tensor parallelism"):
        distckpt.save_checkpoint(root, {"model": ORIGINAL(cut, device_mesh=mesh["data"])})


def test_shards_that_cannot_be_placed_are_refused(tmp_path):
    run_ranks(2, refuse, tmp_path)
    assert distckpt.list_checkpoints(tmp_path) == []


def train_with_snapshots(rank, root, launcher, wrap, killed_after):
    join_launcher(launcher)
    losses = train(job(wrap), 5)
    state = job(wrap, seed=0 if killed_after else 1)
    with distckpt.CheckpointManager(root, state, every=100, snapshot_every=1) as manager:
        start = manager.resume()
        for step in range(start + 1, 6):
            assert train(state, 1) == [losses[step - 1]]
            manager.maybe_save(step)
            if step == killed_after:
                die()
    return start


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [FLAT, ORIGINAL], ids=["flat", "original"])
def test_a_killed_job_goes_on_from_its_snapshot(tmp_path, wrap):
    launcher = Launcher()
    try:
        killed = try_ranks(2, train_with_snapshots, tmp_path, launcher.pid, wrap, 4)
        assert -signal.SIGKILL in [outcome.status for outcome in killed], killed
        assert distckpt.list_checkpoints(tmp_path) == []
        assert run_ranks(2, train_with_snapshots, tmp_path, launcher.pid, wrap, None)[0] in (3, 4)
    finally:
        launcher.lose_memory()
        launcher.end()
