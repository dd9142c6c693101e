"""Models of transformers and PEFT. The oracle is `from_pretrained`."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import distckpt
from distckpt import StateMismatchError, load_weights
from tests.support.ranks import run_ranks
from tests.weights.models import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "Bert": SIZES | {"vocab_size": 16},
    "Dinov2": SIZES | {"image_size": 8, "patch_size": 4},
    "GPT2": {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2, "pad_token_id": 0},
    "Mixtral": SIZES | {"vocab_size": 16, "num_key_value_heads": 2, "num_local_experts": 11},
    "T5": {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
    "ViT": SIZES | {"image_size": 8, "patch_size": 4},
}


def build(name, seed, **changes):
    import transformers

    family = next(family for family in CONFIGS if name.startswith(family))
    config = getattr(transformers, f"{family}Config")(**CONFIGS[family] | changes)
    return randomized(getattr(transformers, name)(config), seed)


def randomized(model, seed):
    """Biases and adapters start as zeros, which would hide a tensor that was not loaded."""
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    return model


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def legacy_bert(state):
    names = {name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in state}
    return {names[name]: value for name, value in state.items()} | {"bert.embeddings.position_ids": torch.arange(4)}


def with_masks(state):
    return state | {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8)}


def with_own_output_layer(state):
    return state | {"lm_head.weight": torch.randn(16, 8)}


@pytest.mark.parametrize(
    ("saved_as", "loaded_as", "change"),
    [
        ("BertForPreTraining", "BertForMaskedLM", legacy_bert),
        ("BertForPreTraining", "BertModel", legacy_bert),
        ("Dinov2Model", "Dinov2Model", dict),
        ("GPT2LMHeadModel", "GPT2LMHeadModel", with_masks),
        ("GPT2Model", "GPT2LMHeadModel", dict),
        ("MixtralForCausalLM", "MixtralForCausalLM", dict),
        ("MixtralForCausalLM", "MixtralModel", dict),
        ("T5ForConditionalGeneration", "T5EncoderModel", dict),
        ("T5ForConditionalGeneration", "T5ForConditionalGeneration", with_own_output_layer),
        ("ViTForImageClassification", "ViTForImageClassification", dict),
    ],
)
def test_the_result_and_the_report_are_those_of_from_pretrained(tmp_path, saved_as, loaded_as, change):
    build(saved_as, 1).save_pretrained(tmp_path)
    rewrite(tmp_path, change)
    model = build(loaded_as, 2)
    expected, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    report = load_weights(model, tmp_path)
    assert_same(model, expected)
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    assert (set(report.missing), set(report.unexpected)) == (set(info["missing_keys"]), set(info["unexpected_keys"]))


def test_a_new_head_a_further_layer_and_a_lost_expert_are_still_errors(tmp_path):
    build("BertModel", 1).save_pretrained(tmp_path / "bert")
    build("MixtralModel", 1).save_pretrained(tmp_path / "mixtral")
    rewrite(tmp_path / "mixtral", lambda state: {name: t for name, t in state.items() if "experts.3.w1" not in name})
    for model, folder, text in (
        (build("BertForSequenceClassification", 2), "bert", "missing +2 +classifier"),
        (build("BertModel", 2, num_hidden_layers=1), "bert", "unexpected +16"),
        (build("MixtralModel", 2), "mixtral", "gate_up_proj"),
    ):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(StateMismatchError, match=text):
            load_weights(model, tmp_path / folder)
        assert_same(model, before)


def test_the_models_own_layout_is_taken_as_it_is(tmp_path):
    source = build("MixtralForCausalLM", 1)
    torch.save(source.state_dict(), tmp_path / "a.pth")
    with distckpt.CheckpointManager(tmp_path / "run", {"model": source}) as manager:
        manager.save(1)
    for name in "a.pth", "run":
        load_weights(model := build("MixtralForCausalLM", 2), tmp_path / name)
        assert_same(model, source)


def into_wrapped_models(rank, folder):
    source, mesh = build("MixtralForCausalLM", 1), init_device_mesh("cpu", (2,))
    model = build("MixtralForCausalLM", 2)
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = fully_shard(checkpoint_wrapper(layer), mesh=mesh)
    fully_shard(model.model, mesh=mesh)
    load_weights(fully_shard(model, mesh=mesh), folder)
    assert_same(model, source)
    load_weights(torch.nn.parallel.DistributedDataParallel(model := build("MixtralForCausalLM", 2)), folder)
    assert_same(model, source)


def test_the_rules_apply_inside_ddp_fsdp2_and_activation_wrappers(tmp_path):
    build("MixtralForCausalLM", 1).save_pretrained(tmp_path, max_shard_size="20KB")
    run_ranks(2, into_wrapped_models, tmp_path)


LORA = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True}


@pytest.mark.parametrize(
    ("base", "kind", "settings"),
    [
        ("GPT2ForSequenceClassification", "LoraConfig", LORA | {"task_type": "SEQ_CLS", "bias": "lora_only"}),
        ("GPT2LMHeadModel", "LoraConfig", LORA | {"use_dora": True, "modules_to_save": ["ln_f"]}),
        ("GPT2Model", "LoraConfig", LORA | {"target_modules": ["wte"]}),
        ("MixtralForCausalLM", "LoraConfig", {"r": 2, "target_modules": ["q_proj", "w1", "w3"]}),
        ("ViTModel", "LoraConfig", {"r": 2, "target_modules": "all-linear"}),
        ("GPT2LMHeadModel", "IA3Config", {"fan_in_fan_out": True}),
        ("GPT2LMHeadModel", "PromptTuningConfig", {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}),
        ("BertForSequenceClassification", "PromptTuningConfig", {"task_type": "SEQ_CLS", "num_virtual_tokens": 2}),
    ],
)
def test_an_adapter_loads_as_peft_loads_it(tmp_path, base, kind, settings):
    import peft

    def adapted(seed, name):
        return randomized(peft.get_peft_model(build(base, 1), getattr(peft, kind)(**settings), name), seed)

    adapted(2, "default").save_pretrained(tmp_path)
    model = adapted(3, "mine")
    assert load_weights(model, tmp_path).is_complete
    assert_same(model, peft.PeftModel.from_pretrained(build(base, 1), tmp_path, "mine"))


def test_an_adapter_needs_a_model_with_the_same_adapter(tmp_path):
    import peft

    source = randomized(peft.get_peft_model(build("GPT2Model", 1), peft.LoraConfig(**LORA)), 2)
    source.save_pretrained(tmp_path)
    with pytest.raises(StateMismatchError, match="It is a PEFT adapter"):
        load_weights(model := build("GPT2Model", 1), tmp_path)
    model.add_adapter(peft.LoraConfig(**LORA))
    load_weights(model, tmp_path)
    assert_same(model, source.get_base_model())
    larger = peft.LoraConfig(**LORA | {"target_modules": ["c_attn", "c_fc"]})
    with pytest.raises(StateMismatchError, match=r"missing +2 .*c_fc\.lora_A"):
        load_weights(peft.get_peft_model(build("GPT2Model", 1), larger), tmp_path)


@pytest.mark.parametrize("source", ["folder", "folder/adapter_model.safetensors", "run"])
def test_an_adapter_that_would_be_scaled_otherwise_is_refused(tmp_path, caplog, source):
    import peft

    def adapted(**changes):
        return peft.get_peft_model(build("GPT2Model", 1), peft.LoraConfig(**LORA | {"lora_alpha": 16} | changes))

    saved = randomized(adapted(), 2)
    saved.save_pretrained(tmp_path / "folder")
    with distckpt.CheckpointManager(tmp_path / "run", {"model": distckpt.Trainable(saved)}) as manager:
        manager.save(1)
    for name, value in {"lora_alpha": 8, "use_rslora": True, "alpha_pattern": {"c_attn": 4}}.items():
        model = adapted(**{name: value})
        before = copy.deepcopy(model)
        with pytest.raises(StateMismatchError, match=f"trained with {name}="):
            load_weights(model, tmp_path / source)
        assert_same(model, before)
    load_weights(model, tmp_path / source, strict=False)
    assert "trained with alpha_pattern" in caplog.text
    load_weights(model := adapted(lora_alpha=16.0, lora_dropout=0.5), tmp_path / source)
    assert_same(model, saved)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_diffusers_folder_with_pickled_weights(tmp_path, sharded):
    saved, name = torch.nn.Linear(2, 2), "diffusion_pytorch_model.bin"
    if sharded:
        name, index = "diffusion_pytorch_model-00001-of-00001.bin", tmp_path / f"{name}.index.json"
        index.write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(saved.state_dict(), name)}))
    torch.save(saved.state_dict(), tmp_path / name)
    load_weights(model := torch.nn.Linear(2, 2), tmp_path)
    assert_same(model, saved)


@pytest.mark.parametrize("optimizers", ["before", "after", "two"])
def test_an_output_layer_that_came_untied_trains_or_stops_the_job(tmp_path, optimizers):
    build("GPT2LMHeadModel", 1).save_pretrained(tmp_path)
    rewrite(tmp_path, with_own_output_layer)
    model = build("GPT2LMHeadModel", 2)
    early = list(model.parameters())
    load_weights(model, tmp_path)
    groups = {"before": [early], "after": [model.parameters()], "two": [early, model.lm_head.parameters()]}[optimizers]
    each, loaded = [torch.optim.SGD(group, lr=0.01) for group in groups], model.lm_head.weight.clone()

    def train():
        for _ in range(3):
            model(torch.arange(4)[None]).logits.sum().backward()
            for optimizer in each:
                optimizer.step()

    if optimizers == "before":
        with pytest.raises(StateMismatchError, match=r"lm_head\.weight .* would never train"):
            train()
        model.lm_head.requires_grad_(False)
        train()
    else:
        train()
        assert not torch.equal(model.lm_head.weight, loaded)


def test_a_config_from_before_the_experts_were_fused_is_no_other_scaling(tmp_path):
    import peft

    def config():
        return peft.LoraConfig(r=2, target_modules=["q_proj", "w1", "w3"])

    saved = randomized(peft.get_peft_model(build("MixtralForCausalLM", 1), config()), 2)
    saved.save_pretrained(tmp_path)
    config().save_pretrained(tmp_path)
    assert saved.peft_config["default"].alpha_pattern != config().alpha_pattern
    load_weights(model := peft.get_peft_model(build("MixtralForCausalLM", 1), config()), tmp_path)
    assert_same(model, saved)
