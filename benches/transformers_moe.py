"""Qwen3-30B-A3B in transformers, on random weights, for `peers.py` to time.

Decoding has a static KV cache and its own mask, so that a step can be captured.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, StaticCache

SETTINGS: dict[str, Any] = {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "tie_word_embeddings": False,
}


def random_model() -> Any:
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(Qwen3MoeConfig(**SETTINGS), dtype=torch.bfloat16).eval()
    # Embeddings that outweigh the layers send different tokens to different experts.
    model.get_input_embeddings().weight.normal_(std=8)
    return model


class Decoder:
    """A step like that of `torch_llama.Decoder`."""

    def __init__(
        self, model: Any, size: tuple[int, int], start: int, room: int
    ) -> None:
        self.model, self.start, self.decodes = model, start, size[1] == 1
        self.first_tokens = torch.randint(model.config.vocab_size, size)
        self.tokens = self.first_tokens.clone()
        self.positions, self.slots = torch.tensor([start]), torch.arange(room)
        self.cache: Any = StaticCache(model.config, room)

    def rewind(self) -> None:
        self.tokens.copy_(self.first_tokens)
        self.positions.fill_(self.start)
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.start)

    def step(self, experts: str) -> None:
        """`experts` names one of transformers' implementations of them."""
        self.model.config._experts_implementation = experts
        inputs = [self.tokens]
        if self.decodes:
            visible = (self.slots <= self.positions).view(1, 1, 1, -1)
            inputs += [visible, self.positions[None], self.cache]
        logits = self.model(*inputs, logits_to_keep=1).logits
        self.tokens[:, -1] = logits[:, -1].argmax(-1)
        self.positions.add_(1)
