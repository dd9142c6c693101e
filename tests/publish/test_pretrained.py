"""A run of a transformers or PEFT model exports as the folder that its own `save_pretrained` writes."""

import json
import random
import zipfile

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, CorruptCheckpointError, Trainable, open_checkpoint
from distckpt.publish import export, keep_tokenizer
from tests.publish.test_export import assert_same, contents, load_folder
from tests.support.ranks import run_ranks

SMALL = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "MixtralForCausalLM": {**SMALL, "num_key_value_heads": 2, "num_local_experts": 3},
    "LlamaForCausalLM": {**SMALL, "tie_word_embeddings": True},
    "BertForMaskedLM": SMALL,
    "ViTForImageClassification": {**SMALL, "image_size": 8, "patch_size": 4},
    "T5ForConditionalGeneration": {"vocab_size": 32, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1},
}
TOKENS = torch.arange(6)[None]


def build(name="LlamaForCausalLM"):
    import transformers

    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**MODELS[name])).eval()


def save(run, model, step=1):
    with CheckpointManager(run, {"model": model}) as manager:
        manager.resume(step=0)
        manager.save(step)
    return run


def settings(file):
    """PEFT writes its sets in any order."""
    found = json.loads(file.read_text())
    return found | {key: sorted(found[key]) for key in ("target_modules", "feedforward_modules") if found.get(key)}


def assert_as_saved(exported, expected):
    assert_same(load_folder(exported), load_folder(expected))
    names = [file.name for file in expected.glob("*config.json")]
    assert {file.name: settings(file) for file in exported.glob("*config.json")} == {
        name: settings(expected / name) for name in names
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_exports_as_save_pretrained_writes_it(tmp_path, name):
    model = build(name)
    export(save(tmp_path / "run", torch.compile(model)), tmp_path / "out", max_shard_size=3000)
    model.save_pretrained(tmp_path / "expected")
    assert_as_saved(tmp_path / "out", tmp_path / "expected")
    loaded = type(model).from_pretrained(tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())

    # A model that was loaded is saved in the layout that it came in.
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    for case, each in enumerate([loaded, type(model).from_pretrained(tmp_path / "fused")]):
        export(save(tmp_path / f"run{case}", each), tmp_path / f"out{case}")
        each.save_pretrained(tmp_path / f"expected{case}")
        assert_as_saved(tmp_path / f"out{case}", tmp_path / f"expected{case}")


@pytest.mark.slow
def test_each_step_has_its_own_config_and_the_users_stays_if_it_is_of_that_model(tmp_path):
    model, run, out = build(), tmp_path / "run", tmp_path / "out"
    ema = torch.optim.swa_utils.AveragedModel(model)
    with CheckpointManager(run, {"model": model, "ema": ema}) as manager:
        manager.save(1)
        model.resize_token_embeddings(40, mean_resizing=False)
        model.generation_config.max_length = 77
        manager.save(2)
    export(run, out, dtype="bf16")
    loaded = type(model).from_pretrained(out)
    assert (loaded.config.vocab_size, loaded.generation_config.max_length, loaded.dtype) == (40, 77, torch.bfloat16)

    export(run, out, step=1)
    loaded = type(model).from_pretrained(out)
    assert (loaded.config.vocab_size, loaded.dtype) == (32, torch.float32)
    assert loaded.generation_config.max_length != 77

    model.config.save_pretrained(out)
    before = contents(out)
    with pytest.raises(CheckpointError, match="differs from the model's config in vocab_size"):
        export(run, out, step=1)
    assert contents(out) == before
    export(run, out)
    assert_same(type(model).from_pretrained(out).state_dict(), model.state_dict())
    export(run, out, step=1, config=ema.module.config)
    assert settings(out / "config.json")["vocab_size"] == 32

    export(run, tmp_path / "ema", entry="ema.module")
    assert_same(type(model).from_pretrained(tmp_path / "ema").state_dict(), ema.module.state_dict())


@pytest.mark.slow
def test_a_config_that_is_not_json_costs_no_checkpoint(tmp_path):
    model = build()
    model.config.hook = object()
    with pytest.raises(CheckpointError, match="pass a config"):
        export(save(tmp_path / "run", model), tmp_path / "out")
    export(tmp_path / "run", tmp_path / "out", config=build().config)
    assert_same(type(model).from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


ADAPTERS = {
    "head": ("LoraConfig", {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["norm"], "bias": "all"}),
    "dora": ("LoraConfig", {"target_modules": ["q_proj"], "use_dora": True, "task_type": "CAUSAL_LM"}),
    "embedding": ("LoraConfig", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tokens": ("LoraConfig", {"target_modules": ["q_proj"], "trainable_token_indices": [1, 2]}),
    "resized": ("LoraConfig", {"target_modules": ["q_proj"]}),
    "ia3": ("IA3Config", {"task_type": "CAUSAL_LM"}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM"}),
}


def adapted(base, case):
    import peft

    kind, options = ADAPTERS[case]
    model = peft.get_peft_model(base, getattr(peft, kind)(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model.eval()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("case", ADAPTERS)
def test_a_peft_model_exports_as_its_adapter(tmp_path, case):
    import peft

    build().save_pretrained(tmp_path / "base")

    def base():
        model = type(build()).from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(40 if case == "resized" else None, mean_resizing=False)
        return model

    model = adapted(base(), case)
    export(save(tmp_path / "whole", model), tmp_path / "out")
    model.save_pretrained(tmp_path / "expected")
    assert_as_saved(tmp_path / "out", tmp_path / "expected")
    export(save(tmp_path / "trainable", Trainable(model)), tmp_path / "out")
    assert torch.equal(peft.PeftModel.from_pretrained(base(), tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


NEW_TOKENS = {
    "frozen": {},
    "indices": {"trainable_token_indices": [33, 34]},
    "copies": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "head": {"modules_to_save": ["lm_head"]},
    "targeted": {"target_modules": ["q_proj", "embed_tokens"]},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("case", [*NEW_TOKENS, "prompt"])
def test_an_adapter_over_new_tokens_resumes_and_exports_with_their_rows(tmp_path, caplog, case, tied):
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    LlamaForCausalLM(LlamaConfig(**SMALL, tie_word_embeddings=tied)).save_pretrained(tmp_path / "base")
    tokens = torch.arange(30, 38)[None]

    def base(seed):
        torch.manual_seed(seed)
        model = LlamaForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    def start(seed):
        config = peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
        if case in NEW_TOKENS:
            config = peft.LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | NEW_TOKENS[case])
        model = peft.get_peft_model(base(seed), config).eval()
        return model, CheckpointManager(tmp_path / "run", {"model": Trainable(model)})

    model, manager = start(1)
    with manager:
        manager.resume()
        model(tokens).logits.square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        manager.save(1)
    resumed, manager = start(2)
    with manager:
        assert manager.resume() == 1
    assert torch.equal(resumed(tokens).logits, model(tokens).logits)
    assert not any("mlp" in name for name in open_checkpoint(tmp_path / "run").lazy("model"))

    export(tmp_path / "run", tmp_path / "out")
    assert torch.equal(peft.PeftModel.from_pretrained(base(3), tmp_path / "out")(tokens).logits, model(tokens).logits)
    assert [record.message for record in caplog.records if record.name == "distckpt"] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("wrap", [Trainable, lambda model: model], ids=["trainable", "whole"])
def test_an_adapter_comes_with_what_else_has_trained(tmp_path, wrap):
    import peft

    def base():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))

    model, inputs = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["0"])), torch.randn(5, 4)
    with CheckpointManager(tmp_path / "run", {"model": wrap(model)}) as manager:
        manager.save(1)
        model.base_model.model[2].requires_grad_(True)
        model(inputs).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        manager.save(2)
        if wrap is Trainable:
            model.base_model.model[2].bias.requires_grad_(False)
            manager.save(3)
    export(tmp_path / "run", tmp_path / "out")
    assert torch.equal(peft.PeftModel.from_pretrained(base(), tmp_path / "out").eval()(inputs), model.eval()(inputs))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_and_a_whole_model_never_share_a_folder(tmp_path):
    import peft

    model, out = adapted(build(), "head"), tmp_path / "out"
    model.add_adapter("second", peft.LoraConfig(target_modules=["k_proj"]))
    export(save(tmp_path / "lora", model), out)
    files = export(save(tmp_path / "whole", build()), out)
    assert set(out.iterdir()) == set(files)
    assert_same(type(build()).from_pretrained(out).state_dict(), build().state_dict())
    before = contents(out)
    with pytest.raises(CheckpointError, match="holds a whole model"):
        export(tmp_path / "lora", out)
    assert contents(out) == before


@pytest.mark.slow
def test_other_adapters_get_subfolders_and_one_that_peft_computes_is_refused(tmp_path):
    import peft

    model = build()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    export(save(tmp_path / "added", model), tmp_path / "one")
    model.save_pretrained(tmp_path / "expected")
    assert_same(load_folder(tmp_path / "one"), load_folder(tmp_path / "expected"))

    model = adapted(build(), "head")
    model.add_adapter("second", peft.LoraConfig(target_modules=["k_proj"]))
    export(save(tmp_path / "run", model), tmp_path / "two")
    model.save_pretrained(tmp_path / "both")
    for name in ("", "second"):
        assert_as_saved(tmp_path / "two" / name, tmp_path / "both" / name)

    config = peft.PromptEncoderConfig(num_virtual_tokens=2, encoder_hidden_size=4, task_type="CAUSAL_LM")
    with pytest.raises(CheckpointError, match="save_pretrained"):
        export(save(tmp_path / "encoded", peft.get_peft_model(build(), config)), tmp_path / "none")


def save_sharded(rank, folder):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    for name, model in {"mixtral": build("MixtralForCausalLM"), "lora": adapted(build(), "head")}.items():
        model.save_pretrained(folder / f"{name}-expected", is_main_process=rank == 0)
        layers = (model.get_base_model() if name == "lora" else model).model.layers
        layers[0] = fully_shard(checkpoint_wrapper(layers[0]))
        save(folder / name, fully_shard(model))


@pytest.mark.slow
def test_a_sharded_model_exports_alike(tmp_path):
    run_ranks(2, save_sharded, tmp_path)
    for name in ("mixtral", "lora"):
        export(tmp_path / name, tmp_path / f"{name}-out")
        assert_as_saved(tmp_path / f"{name}-out", tmp_path / f"{name}-expected")


class Vocabulary:
    def save_pretrained(self, folder):
        with open(f"{folder}/vocab.txt", "wb") as file:
            file.write(random.Random(0).randbytes(100))


def test_a_kept_tokenizer_is_written_once_checked_and_exported(tmp_path):
    keep_tokenizer(run := tmp_path / "run", Vocabulary())
    archive = run / "distckpt-tokenizer.zip"
    first = archive.stat().st_ino
    keep_tokenizer(save(run, torch.nn.Linear(2, 2)), Vocabulary())
    assert archive.stat().st_ino == first
    export(run / "step-00000001", out := tmp_path / "out")
    assert (out / "vocab.txt").read_bytes() == random.Random(0).randbytes(100)
    (out / "vocab.txt").write_text("mine")
    export(run, out)
    assert (out / "vocab.txt").read_text() == "mine"

    before = contents(out)
    archive.write_bytes(archive.read_bytes().replace(random.Random(0).randbytes(100), bytes(100)))
    with pytest.raises(CorruptCheckpointError, match="CRC"):
        export(run, out)
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("../escaped", "text")
    with pytest.raises(CorruptCheckpointError, match="escaped"):
        export(run, out)
    assert contents(out) == before


def test_a_config_may_be_a_dict(tmp_path):
    run = save(tmp_path / "run", torch.nn.Linear(2, 2))
    export(run, tmp_path / "out", config={"n": 1, "dtype": torch.float32})
    assert settings(tmp_path / "out/config.json") == {"n": 1, "dtype": "float32"}
    for config, message in [({"n": object()}, "cannot be written as JSON"), (3, "a path or a dict")]:
        with pytest.raises(CheckpointError, match=message):
            export(run, tmp_path / "other", config=config)
