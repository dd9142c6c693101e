"""What `to_empty` leaves undone is put right, or stops the job when it begins to train."""

import pytest
import torch
from torch import nn

import distckpt
from distckpt import CheckpointManager, StateMismatchError
from tests.state.common import Wrapper, resume, save
from tests.support.training import assert_same
from tests.test_setups import descend

pytestmark = pytest.mark.usefixtures("quick_collections")


def frequencies(base):
    return base ** -torch.linspace(0, 1, 4)


class Rotary(nn.Module):
    def __init__(self, base=100.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(4, 4), nn.Linear(4, 4, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("frequencies", frequencies(base), persistent=False)
        self.register_buffer("calls", torch.zeros(3), persistent=False)
        self.register_buffer("scores", torch.zeros(3), persistent=False)

    def forward(self):
        self.calls += 1
        return self.head(self.embed(torch.arange(4)) * self.frequencies)[0].square().mean()


def emptied(stale=0.0, tie=False):
    with torch.device("meta"):
        model = Rotary()
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.fill_(stale)
    if tie:
        model.head.weight = model.embed.weight
    return model


def train(model):
    descend(torch.optim.SGD(model.parameters(), lr=0.1), model())
    return model


@pytest.fixture
def parent(tmp_path):
    for folder, hold in (("parent", lambda model: model), ("wrapped", Wrapper)):
        with CheckpointManager(tmp_path / folder, {"model": hold(model := Rotary())}) as manager:
            manager.resume()
            train(model).scores = torch.tensor([5.0, 1, 9])  # scratch space, which each start finds empty
            manager.save(1)
    return tmp_path / "parent"


def fork(parent, model):
    with CheckpointManager(parent.parent / "fork", {"model": model}) as manager:
        manager.load(parent)


LOADS = {
    "resume": lambda parent, model: resume(parent, {"model": model}),
    "load": fork,
    "load_weights": lambda parent, model: distckpt.load_weights(model, parent),
    "wrapped": lambda parent, model: resume(parent.parent / "wrapped", {"model": Wrapper(model)}),
}
each_load = pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)


@each_load
@pytest.mark.parametrize("stale", [0.0, 7.0, torch.nan])
def test_an_uninitialised_buffer_stops_the_first_step_and_the_first_save(parent, tmp_path, load, stale):
    load(parent, model := emptied(stale, tie=True))
    model()  # an evaluator goes on
    train(Rotary())  # and so does another model
    with pytest.raises(StateMismatchError, match="buffers frequencies look uninitialised"):
        train(model.double())
    with pytest.raises(StateMismatchError, match="buffers frequencies look uninitialised"):
        save(tmp_path / "next", {"model": model})
    assert_same(model.float().state_dict(), train(Rotary()).state_dict())


@each_load
def test_a_script_may_mend_the_model_after_the_load(parent, load):
    load(parent, model := emptied())
    model.frequencies, model.head.weight = frequencies(100.0), model.embed.weight
    assert_same(train(model).state_dict(), train(train(Rotary())).state_dict())


@each_load
@pytest.mark.parametrize("base", [100.0, 1e6])
def test_a_buffer_that_follows_a_new_setting_is_no_doubt(parent, load, base, caplog):
    load(parent, model := Rotary(base))
    assert torch.equal(train(model).frequencies, frequencies(base)) and not caplog.messages


@each_load
def test_weights_that_have_come_untied_stop_the_first_step_unless_they_are_to_part(parent, load, caplog):
    (model := emptied()).frequencies.copy_(frequencies(100.0))
    load(parent, model)
    assert not caplog.messages
    with pytest.raises(StateMismatchError, match=r"embed\.weight and head\.weight were tied"):
        train(model)
    model.head.weight.data = model.head.weight.data.clone()
    assert not torch.equal(train(model).head.weight, model.embed.weight)


def test_load_weights_takes_a_model_that_was_built_untied_as_it_is(parent):
    (model := Rotary()).head = nn.Linear(4, 4, bias=False)
    distckpt.load_weights(model, parent)
    assert not torch.equal(train(model).head.weight, model.embed.weight)


def test_a_model_on_the_meta_device_is_told_what_to_empty_will_leave_undone(parent):
    with torch.device("meta"):
        model = Rotary()
    with pytest.raises(StateMismatchError, match=r"to_empty.*frequencies.*head\.weight to embed\.weight"):
        resume(parent, {"model": model})


def test_a_frozen_teacher_stops_its_students_step_for_as_long_as_it_exists(parent):
    resume(parent, {"model": (teacher := emptied().requires_grad_(False))})
    try:
        train(Rotary())
    except StateMismatchError as error:
        message = str(error)
    assert "frequencies" in message and "were tied" not in message
    del teacher
    train(Rotary())


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, initializer_range=0.5, **sizes, **options))


def empty_llama(**options):
    with torch.device("meta"):
        model = llama(**options)
    for buffer in model.to_empty(device="cpu").buffers():
        buffer.zero_()
    return model


@pytest.mark.slow
def test_the_buffers_of_transformers_are_computed_as_from_pretrained_does(tmp_path, caplog):
    tokens, source = torch.arange(8)[None], llama()
    save(tmp_path / "run", {"model": source})
    save(tmp_path / "wrapped", {"model": Wrapper(source)})
    source.save_pretrained(tmp_path / "folder")
    caplog.clear()
    loads = [
        lambda model: distckpt.load_weights(model, tmp_path / "folder"),
        lambda model: resume(tmp_path / "run", {"model": model}),
        lambda model: resume(tmp_path / "wrapped", {"model": Wrapper(model)}),
    ]
    for load in loads:
        load(model := empty_llama())
        assert torch.equal(model(tokens).logits, source(tokens).logits)
        (stretched := llama()).model.rotary_emb.inv_freq /= 8  # the script's own, for a longer context
        load(stretched)
        assert torch.equal(stretched.model.rotary_emb.inv_freq, source.model.rotary_emb.inv_freq / 8)
    assert not caplog.messages


@pytest.mark.slow
def test_the_config_of_transformers_says_whether_weights_are_to_part(tmp_path):
    save(tmp_path / "run", {"model": llama(tie_word_embeddings=True)})
    resume(tmp_path / "run", {"model": (model := empty_llama(tie_word_embeddings=False))})
    save(tmp_path / "untied", {"model": model})
    resume(tmp_path / "run", {"model": (model := empty_llama(tie_word_embeddings=True))})
    with pytest.raises(distckpt.StateMismatchError, match="were tied"):
        save(tmp_path / "accident", {"model": model})
