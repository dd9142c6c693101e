"""Tiny runs of TRL's and sentence-transformers' trainers, with models and tokenizers that are made here."""

import random

import datasets
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from distckpt.integrations.transformers import DistckptMixin

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
ARGUMENTS = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
ARGUMENTS |= {"learning_rate": 0.01, "max_steps": 6, "save_steps": 1, "logging_steps": 2}
ARGUMENTS |= {"per_device_train_batch_size": 2}
SIZES = {"vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 16}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32, "pad_token_id": 0}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def save_models(folder):
    torch.manual_seed(0)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, eos_token_id=1, attention_dropout=0.1))
    for name, model in ("llama", llama), ("bert", transformers.BertModel(transformers.BertConfig(**SIZES))):
        model.save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)


def texts(*columns, count=16, **more):
    draw = random.Random(0)
    rows = {
        name: ["".join(f" {word}" for word in draw.choices(WORDS[2:], k=4)) for _ in range(count)] for name in columns
    }
    return datasets.Dataset.from_dict(rows | more)


def reward(completions, **_):
    return [float(text.count("a") + len(set(text))) for text in completions]


def build(kind, models_folder, folder, *, ours, callbacks=(), **arguments):
    datasets.disable_progress_bars()
    transformers.set_seed(0)
    make = _sentence_trainer if kind == "softmax loss" else _trl_trainer
    cls, parts = make(kind, models_folder, str(folder), arguments)
    trainer = (type("Mine", (DistckptMixin, cls), {}) if ours else cls)(**parts, callbacks=list(callbacks))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _trl_trainer(kind, models_folder, folder, arguments):
    import trl

    name = kind.split()[0]
    options = {
        "SFT": {"loss_type": "nll"},
        "DPO with a synchronised reference": {"sync_ref_model": True, "ref_model_sync_steps": 2},
        "GRPO with adaptive entropy": {"use_adaptive_entropy": True, "entropy_coef": 0.01, "entropy_target": 5.0},
        "GRPO within its iterations": {"num_iterations": 2, "steps_per_generation": 2, "beta": 0.1},
        "RLOO within its iterations": {"num_iterations": 2},
    }[kind] | {"gradient_checkpointing": False}
    parts = {"model": str(models_folder / "llama"), "processing_class": tokenizer()}
    if name in ("GRPO", "RLOO"):
        options |= {"num_generations": 2, "max_completion_length": 4}
        parts |= {"train_dataset": texts("prompt", count=4), "reward_funcs": reward}
    else:
        parts["train_dataset"] = texts("text") if name == "SFT" else texts("prompt", "chosen", "rejected")
    args = getattr(trl, f"{name}Config")(folder, **ARGUMENTS | options | arguments)
    return getattr(trl, f"{name}Trainer"), parts | {"args": args}


def _sentence_trainer(kind, models_folder, folder, arguments):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    model = st.SentenceTransformer(str(models_folder / "bert"), device="cpu", local_files_only=True)
    data = texts("first", "second", label=[number % 3 for number in range(16)])
    args = st.SentenceTransformerTrainingArguments(folder, **ARGUMENTS | arguments)
    parts = {
        "model": model,
        "args": args,
        "loss": SoftmaxLoss(model, 8, 3),
        "train_dataset": data,
        "eval_dataset": data,
    }
    return st.SentenceTransformerTrainer, parts
