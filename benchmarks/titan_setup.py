"""A job for torchtitan's real trainer that needs no download and no GPU. Import it before torchtitan.

torchtitan takes a GPU for granted in a few places outside checkpointing. Without one, those get stand-ins here.
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule

WORDS = [f"w{number}" for number in range(60)]


def _stand_in_for_a_gpu() -> None:
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()  # it imports triton
    from torchtitan.tools import utils

    def nothing(*_: Any, **__: Any) -> None:
        pass

    utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
    utils.device_module = SimpleNamespace(
        get_device_name=lambda _: "cpu",
        get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 34),
        memory_stats=lambda _: defaultdict(int),
        current_device=lambda: 0,
        set_device=nothing,
        reset_peak_memory_stats=nothing,
        empty_cache=nothing,
    )
    from torchtitan.distributed import utils as distributed_utils

    distributed_utils.set_pg_timeouts = nothing
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_for_gloo(module: FSDPModule, factor: float) -> None:
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM

    FSDPModule.set_gradient_divide_factor = set_factor_for_gloo


if not torch.cuda.is_available():
    _stand_in_for_a_gpu()


def make_assets(folder: Path, documents: int = 200) -> None:
    """A tokenizer with a token for each word, and text of random words."""
    (folder / "text").mkdir(parents=True)
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    draw = random.Random(0)
    texts = (" ".join(draw.choices(WORDS, k=draw.randint(3, 40))) for _ in range(documents))
    (folder / "text/train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def llama_config(assets: Path, *, dim: int, layers: int, vocabulary: int = 64) -> Any:
    """torchtitan's Llama 3 in this size, with its fused attention weights and its own checkpointer."""
    from datasets import Dataset
    from torchtitan.hf_datasets import DatasetConfig
    from torchtitan.hf_datasets.text_datasets import DATASETS
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    def read(path: str) -> Dataset:
        return Dataset.from_list([json.loads(line) for line in Path(path).read_text().splitlines()])

    DATASETS["words"] = DatasetConfig(str(assets / "text/train.jsonl"), read, lambda sample: sample["text"])
    config = llama3_debugmodel()
    model = config.model_spec.model
    rope = model.layers[0].attention.rope
    rope.dim, rope.max_seq_len = dim // 4, 64
    model.layers = llama3._build_llama3_layers(
        n_layers=layers, dim=dim, n_heads=4, hidden_dim=3 * dim, rope=rope, attn_backend="flex"
    )
    for layer in model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()  # FlexAttention has no backward on CPU
    model.dim = model.tok_embeddings.embedding_dim = model.norm.normalized_shape = model.lm_head.in_features = dim
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = vocabulary
    config.loss.loss_fn.global_vocab_size = vocabulary

    config.hf_assets_path, config.dataloader.dataset = str(assets), "words"
    config.training.seq_len, config.training.local_batch_size = 16, 2
    config.training.disable_cuda_graphs, config.training.mixed_precision_param = True, "float32"
    config.debug.seed, config.debug.enable_structured_logging, config.activation_checkpoint = 1, False, None
    config.parallelism.spmd_backend = "partial_dtensor"  # the default needs a newer FSDP2 than torch 2.13 has
    return config
