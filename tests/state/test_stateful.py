"""Objects with `state_dict` and `load_state_dict`: in place where that is safe, and with the objects inside them."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

import distckpt
from tests.state.common import Wrapper, read, resume, save
from tests.support.training import assert_same, tiny_model
from tests.test_setups import descend


def wide(seed):
    torch.manual_seed(seed)
    return nn.Linear(1024, 512)


def test_a_wrapped_model_is_read_into_its_own_memory(tmp_path, path_taken):
    class Recording(Wrapper):
        def load_state_dict(self, state):
            given.append([tensor.data_ptr() for tensor in state.values()])
            super().load_state_dict(state)

    given = []
    save(tmp_path, {"model": Wrapper(wide(1))})
    resume(tmp_path, {"model": Recording(model := wide(2))})
    assert_same(model.state_dict(), wide(1).state_dict())
    assert given == [[parameter.data_ptr() for parameter in model.parameters()]]


@pytest.mark.parametrize("size", [4, 1 << 19])
def test_an_object_may_clear_its_memory_before_it_copies_into_it(tmp_path, size):
    class Replay:
        def __init__(self, last):
            self.items = torch.zeros(size)
            self.items[-1] = last

        def state_dict(self):
            return {"items": self.items}

        def load_state_dict(self, state):
            self.items.zero_().add_(state["items"])

    save(tmp_path, {"replay": Replay(1), "model": tiny_model(1)})
    expected = torch.rand(1)
    resume(tmp_path, state := {"replay": Replay(2), "model": tiny_model(2)})
    assert_same((state["replay"].items, torch.rand(1)), (Replay(1).items, expected))
    assert_same(state["model"].state_dict(), tiny_model(1).state_dict())


@pytest.mark.parametrize("skip", [[], ["model"]])
def test_best_weights_that_start_as_references_to_a_wrapped_model_stay_apart_from_it(tmp_path, skip):
    class Best:
        def __init__(self, weights):
            self.weights = weights

        def state_dict(self):
            return self.weights

        def load_state_dict(self, state):
            self.weights = state

    def make(model, best):
        return {"dict": best.state_dict(), "object": Best(best.state_dict()), "model": Wrapper(model)}

    save(tmp_path, make(wide(1), wide(2)))
    resume(tmp_path, state := make(model := wide(3), model), skip=skip)
    assert_same(model.state_dict(), wide(3 if skip else 1).state_dict())
    assert_same([state["dict"], state["object"].weights], [wide(2).state_dict()] * 2)


def test_a_tensor_that_the_checkpoint_lacks_is_named(tmp_path, caplog):
    save(tmp_path, {"model": Wrapper(tiny_model())})
    resume(tmp_path, {"model": Wrapper(tiny_model().append(nn.PReLU()))})
    assert len(caplog.messages) == 1 and "lacks model/4.weight" in caplog.text


class WarmUp(LRScheduler):
    """Its state holds the scheduler that takes over from it."""

    def __init__(self, optimizer, steps, after):
        self.steps, self.after, self.finished = steps, after, False
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch <= self.steps:
            return [base * (self.last_epoch + 1) / (self.steps + 1) for base in self.base_lrs]
        self.finished = True
        self.after.step()
        return self.after.get_last_lr()


def test_a_scheduler_inside_another_is_restored_in_place(tmp_path, caplog):
    def make(seed, has_after=True):
        optimizer = torch.optim.SGD((model := tiny_model(seed)).parameters(), lr=0.1)
        scheduler = WarmUp(optimizer, 2, CosineAnnealingLR(optimizer, 9) if has_after else None)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def train(state):
        losses = []
        for _ in range(4):
            losses.append(descend(state["optimizer"], state["model"](torch.randn(3, 4)).square().mean()))
            state["scheduler"].step()
        return losses

    train(state := make(1))
    save(tmp_path, state)
    expected = train(state)
    after = (state := make(2))["scheduler"].after
    resume(tmp_path, state)
    assert train(state) == expected and state["scheduler"].after is after and not caplog.messages
    assert read(tmp_path, "scheduler")["after"]["last_epoch"] == 2
    with pytest.raises(distckpt.StateMismatchError, match="scheduler/after was an object"):
        resume(tmp_path, make(2, has_after=False))


def test_an_object_that_holds_itself_is_refused(tmp_path):
    class Loop(Wrapper):
        def state_dict(self):
            return {"again": self}

    with pytest.raises(distckpt.CheckpointError, match="contains itself"):
        save(tmp_path, {"loop": Loop(None)})
