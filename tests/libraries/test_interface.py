"""The one interface to other libraries, and the private names that stand behind it."""

import json
from pkgutil import resolve_name

import pytest
import torch
from torch import nn

import distckpt
from distckpt import libraries
from distckpt.libraries import sentence_transformers
from distckpt.libraries.base import Library, Translation
from distckpt.libraries.descriptions import KEY, read_description
from distckpt.state.models.modules import ModuleView


class ShoutingLinear(nn.Linear):
    """Of a library whose files have their names in capitals."""


class Shouting(Library):
    name = "shouting"
    classes = (f"{__name__}.ShoutingLinear",)

    def translate(self, view, offered):
        return Translation({name.lower(): name for name in offered})


def test_a_new_library_is_one_class_and_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "LIBRARIES", (*libraries.LIBRARIES, Shouting()))
    saved, model = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(ShoutingLinear(2, 2))
    torch.save({name.upper(): value for name, value in saved.state_dict().items()}, tmp_path / "loud.pt")
    distckpt.load_weights(model, tmp_path / "loud.pt")
    assert torch.equal(model[0].weight, saved[0].weight)
    assert ModuleView(saved).libraries == ()


def test_descriptions_from_before_they_named_their_library_are_read():
    fields = {
        "config": {"n": 1},
        "generation_config": None,
        "size": 2,
        "tied": None,
        "ignored": [],
        "conversions": None,
    }
    fields |= {"adapters": {}, "trained": ["norm.weight"], "problem": None}
    library, description = read_description({KEY: json.dumps({"is_peft": False, **fields})})
    assert (library.name, description.config) == ("transformers", {"n": 1})
    library, description = read_description({KEY: json.dumps({"is_peft": True, **fields})})
    assert (library.name, description.trained) == ("peft", ("norm.weight",))


@pytest.mark.slow
@pytest.mark.parametrize("library", [each.name for each in libraries.LIBRARIES if each.name != "deepspeed"])
def test_classes_are_where_they_were(library):
    pytest.importorskip(library)
    assert_classes_exist(library)


def assert_classes_exist(library_name):
    (library,) = (each for each in libraries.LIBRARIES if each.name == library_name)
    for name in library.classes:
        cls = resolve_name(name)
        assert f"{cls.__module__}.{cls.__qualname__}" == name


@pytest.mark.slow
def test_private_names_of_transformers_and_peft():
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    for name in [
        "transformers.conversion_mapping.get_model_conversion_mapping",
        "transformers.core_model_loading.WeightConverter.add_tensor",
        "transformers.core_model_loading.WeightRenaming",
        "transformers.core_model_loading.dot_natural_key",
        "transformers.core_model_loading.rename_source_key",
        "transformers.core_model_loading.revert_weight_conversion",
        "transformers.integrations.peft.PeftAdapterMixin",
        "peft.utils.other.EMBEDDING_LAYER_NAMES",
        "peft.utils.transformers_weight_conversion.convert_peft_adapter_state_dict_for_transformers",
    ]:
        assert resolve_name(name), name
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    model = transformers.GPT2LMHeadModel._from_config(config)
    assert model.all_tied_weights_keys == {"lm_head.weight": "transformer.wte.weight"}
    assert model._hf_peft_config_loaded is False
    assert not model._keys_to_ignore_on_save
    assert callable(model._adjust_missing_and_unexpected_keys)


@pytest.mark.slow
def test_private_names_of_sentence_transformers():
    pytest.importorskip("sentence_transformers")
    assert resolve_name(f"{sentence_transformers._MODEL}._get_model_config")
    assert issubclass(*map(resolve_name, [sentence_transformers._TRANSFORMER, sentence_transformers._INPUT_MODULE]))
