"""A GPT-2 style language model in four sizes, and a digest of its weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int = 256
    dropout: float = 0.1


SIZES = {
    "tiny": Config(layers=2, heads=2, width=64, context=32),
    "small": Config(layers=4, heads=4, width=256, context=64),
    "medium": Config(layers=6, heads=6, width=384, context=128),  # 10,795,008 parameters
    "gpt2": Config(layers=12, heads=12, width=768, context=1024, vocabulary=50257),  # 124,439,808 parameters
}


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.projection(attended))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """Maps tokens of shape (batch, time) to logits of shape (batch, time, vocabulary)."""

    def __init__(self, config: Config = SIZES["gpt2"]) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False, device="meta")
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def digest(weights: Mapping[str, Tensor]) -> str:
    """Hash a state dict's values. With sharded weights, every rank must call this."""
    hashed = hashlib.sha256()
    for _, value in sorted(weights.items()):
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        hashed.update(whole.cpu().flatten().view(torch.uint8).numpy())
    return hashed.hexdigest()[:16]
