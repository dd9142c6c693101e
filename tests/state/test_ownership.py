"""Who owns a value is found out at every save, and decides what a rank gets back."""

import logging
import logging.handlers
import random

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distckpt
from distckpt.tensors import sharding
from tests.state.common import read, resume, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, contents, seed_everything, tiny_model, tiny_state, train_step


def drifting(rank, folder, accelerator):
    if accelerator:
        sharding.is_host_memory = lambda tensor: False

    def at(step):
        """One element differs at steps 2 and 3, and another tensor's at 3 and 4."""
        torch.manual_seed(step)
        model, array = nn.Linear(512, 512, bias=False), np.full(1 << 17, float(step))
        model.weight.data[300, 7] += rank * (step in (2, 3))
        array[12345] += rank * (step in (3, 4))
        return {"model": model, "array": array, "progress": {"loss": step + rank * (step == 4)}}

    sizes, state = [], {}
    with distckpt.CheckpointManager(folder, state) as manager:
        for step in range(1, 6):
            state |= at(step)
            sizes.append(manager.save(step).result().nbytes >> 20)
        for step in range(1, 6):
            manager.resume(step)
            assert_same(contents(state), contents(at(step)))
    return sizes


@pytest.mark.parametrize("accelerator", [False, True])
def test_a_value_is_stored_for_each_rank_only_while_it_differs(tmp_path, accelerator):
    assert run_ranks(2, drifting, tmp_path, accelerator)[0] == [2, 3, 4, 3, 2]


def replicated(rank, folder):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(700, 1001), nn.Linear(1001, 3)))
    save(folder, {"model": model})
    return model.module.state_dict()


def test_each_rank_writes_its_part_as_ordinary_safetensors(tmp_path):
    expected = run_ranks(3, replicated, tmp_path)[0]
    files = sorted(tmp_path.glob("step-*/*.safetensors"))
    total = sum(tensor.nbytes for tensor in expected.values())
    assert [round(3 * file.stat().st_size / total, 1) for file in files] == [1, 1, 1]
    pieces = {}
    for file in files:
        with safe_open(file, "pt") as shard:
            for key in shard.keys():  # noqa: SIM118
                name, _, span = key.partition("[")
                pieces.setdefault(name, {})[span and int(span.split(":")[1])] = shard.get_tensor(key)
    for name, tensor in expected.items():
        assert_same(torch.cat([piece for _, piece in sorted(pieces[f"model/{name}"].items())]), tensor)


def ddp_state(seed):
    state = tiny_state(seed, lambda model: DistributedDataParallel(torch.compile(model, backend="eager")))
    return state | {
        "own": torch.Generator().manual_seed(torch.distributed.get_rank() + seed),
        "shared": random.Random(seed),
    }


def draws(state):
    return torch.rand(1), np.random.rand(), random.random(), torch.rand(1, generator=state["own"])


def plainly(state):
    model = state["model"].module._orig_mod
    return contents({name: state[name] for name in ("optimizer", "scheduler", "progress")} | {"model": model})


def saving_ddp(rank, folder):
    with torch.compiler.set_stance("force_eager"):
        state = ddp_state(0)
        seed_everything(rank)
        train_step(state)
        state["model"].module._orig_mod[3].bias.data += rank  # as a rank with a faulty device might
        save(folder, state)
    return plainly(state), draws(state), state["shared"].random()


def resuming_ddp(rank, folder):
    logging.getLogger("distckpt").addHandler(log := logging.handlers.BufferingHandler(100))
    seed_everything(50)
    unresumed = draws(ddp_state(50))
    seed_everything(50)
    resume(folder, state := ddp_state(50))
    return plainly(state), draws(state), state["shared"].random(), unresumed, [r.getMessage() for r in log.buffer]


def test_differing_values_go_back_to_their_rank_or_else_come_from_the_lowest(tmp_path):
    saved = run_ranks(2, saving_ddp, tmp_path)
    assert not torch.equal(*(each[0]["model"]["1.running_mean"] for each in saved))
    for found, expected in zip(run_ranks(2, resuming_ddp, tmp_path), saved, strict=True):
        assert_same(found[:3], expected)
        assert found[4] == []
    results = run_ranks(3, resuming_ddp, tmp_path)
    for rank, (values, drawn, shared, unresumed, _) in enumerate(results):
        assert_same((values, drawn, shared), (saved[0][0], saved[rank][1] if rank < 2 else unresumed, saved[0][2]))
    (warning,) = results[0][4]
    assert warning == (
        "model/1.running_mean, model/1.running_var, model/3.bias, progress differed between the ranks that saved them: "
        "taking the lowest rank's values"
    )
    resume(tmp_path, {"model": (model := tiny_model(9))})
    assert_same(model.state_dict(), saved[0][0]["model"])


class Extra(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def private_state(rank, seed):
    stream = {"offset": seed + rank, f"only {rank}": torch.full((rank + 1,), seed)}
    return {
        "expert": tiny_model(seed + rank),
        "stream": distckpt.PerRank(stream),
        "equal": distckpt.PerRank(torch.full((2,), seed)),
        "nested": {"inner": distckpt.PerRank([seed + rank])},
        "extra": Extra({f"seen by {rank}": seed}),
        "on one rank": tiny_model(seed) if rank == 1 else None,
    }


def private(rank, folder):
    def values(state):
        unwrapped = {name: getattr(obj, "obj", obj) for name, obj in state.items()}
        return contents(unwrapped | {"nested": state["nested"]["inner"].obj})

    save(folder, saved := private_state(rank, 10))
    with distckpt.CheckpointManager(folder, state := private_state(rank, 20)) as manager:
        assert_same(manager.peek("stream"), saved["stream"].obj)
        manager.resume()
    assert_same(values(state), values(saved))


def test_private_values_need_as_many_ranks_and_are_never_blended(tmp_path):
    run_ranks(2, private, tmp_path)
    state = private_state(0, 30) | {"on one rank": tiny_model(30)}
    with pytest.raises(distckpt.StateMismatchError) as error:
        resume(tmp_path, state)
    assert "expert/0.weight differed between the ranks" in str(error.value)
    assert "stream is PerRank, so it needs the 2 ranks" in str(error.value)
    assert "skip=['equal', 'expert', 'nested', 'stream']" in str(error.value)
    resume(tmp_path, state, skip=["equal", "expert", "nested", "stream"])
    assert state["extra"].extra == {"seen by 0": 10} and state["stream"].obj["offset"] == 30
    assert_same(state["on one rank"].state_dict(), tiny_model(10).state_dict())
    with pytest.raises(distckpt.StateMismatchError, match=r"expert/0\.weight differed between the ranks"):
        read(tmp_path, "expert")
    assert_same(distckpt.open_checkpoint(tmp_path, rank=1).read("expert"), tiny_model(11).state_dict())


def one_rank_is_wrong(rank, folder):
    with distckpt.CheckpointManager(folder, state := {"table": torch.ones(2), "notes": []}) as manager:
        manager.save(1)
        state["notes"] += [object()] * rank
        with pytest.raises(distckpt.CheckpointError, match="rank 1: notes/0 is a object"):
            manager.save(2)
        state |= {"table": torch.zeros(2 + rank), "notes": []}
        with pytest.raises(distckpt.StateMismatchError, match=r"table has the shape \(3,\) here.*\(rank 1\)"):
            manager.resume()
        assert not state["table"].any()


def test_a_fault_in_one_ranks_state_is_raised_on_all(tmp_path):
    run_ranks(2, one_rank_is_wrong, tmp_path)
