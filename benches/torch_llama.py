"""A Llama in PyTorch, on random weights, for `peers.py` to time.

It is written for speed: a static KV cache, fused projections, flash attention for
prompts, and the next token chosen on the device, with no wait between tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

SHORTEST_CACHE = 256


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int
    tied_head: bool

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads


SHAPES = {
    "smollm2-135m": Shape(30, 576, 9, 3, 1536, 49152, tied_head=True),
    "llama-3.2-1b": Shape(16, 2048, 32, 8, 8192, 128256, tied_head=True),
    "llama-3.1-8b": Shape(32, 4096, 32, 8, 14336, 128256, tied_head=False),
}


def constant(values: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(values.bfloat16(), requires_grad=False)


def matrix(rows: int, columns: int) -> torch.nn.Parameter:
    return constant(torch.empty(rows, columns, dtype=torch.bfloat16).normal_(std=0.02))


def norm(x: Tensor, scale: Tensor) -> Tensor:
    return functional.rms_norm(x, scale.shape, scale, eps=1e-5)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).type_as(x)


class Layer(torch.nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.head_counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.attention_norm = constant(torch.ones(shape.hidden))
        self.qkv = matrix(sum(self.head_counts) * shape.head_size, shape.hidden)
        self.out = matrix(shape.hidden, shape.hidden)
        self.mlp_norm = constant(torch.ones(shape.hidden))
        self.gate_up = matrix(2 * shape.mlp, shape.hidden)
        self.down = matrix(shape.hidden, shape.mlp)

    def forward(
        self,
        x: Tensor,
        cache: Cache,
        positions: Tensor,
        turns: tuple[Tensor, Tensor],
        visible: Tensor | None,
    ) -> Tensor:
        """`x` is [batch, tokens, hidden]. With no `visible`, it is a whole prompt."""
        heads = functional.linear(norm(x, self.attention_norm), self.qkv)
        heads = heads.view(*x.shape[:2], -1, self.head_size).transpose(1, 2)
        query, key, value = torch.split(heads, self.head_counts, dim=1)
        query, key = rotate(query, *turns), rotate(key, *turns)
        cache.keys[:, :, positions] = key
        cache.values[:, :, positions] = value
        if visible is not None:
            key, value = cache.keys, cache.values
        attended = functional.scaled_dot_product_attention(
            query, key, value, visible, is_causal=visible is None, enable_gqa=True
        )
        x = x + functional.linear(attended.transpose(1, 2).flatten(2), self.out)
        gate, up = functional.linear(norm(x, self.mlp_norm), self.gate_up).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, self.down)


class Cache(torch.nn.Module):
    """One layer's. Random contents stand for a prompt that has been read."""

    keys: Tensor
    values: Tensor

    def __init__(self, shape: Shape, batch: int, tokens: int) -> None:
        super().__init__()
        for name in ("keys", "values"):
            cache = torch.randn(batch, shape.kv_heads, tokens, shape.head_size)
            self.register_buffer(name, cache.bfloat16())


class Weights(torch.nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = matrix(shape.vocabulary, shape.hidden)
        self.layers = torch.nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = constant(torch.ones(shape.hidden))
        self.head = (
            self.embedding
            if shape.tied_head
            else matrix(shape.vocabulary, shape.hidden)
        )


class Decoder(torch.nn.Module):
    """A step that reads `tokens` at `positions`, and puts its choice in the last.

    With one token a row it decodes, and advances. With more, it reads a prompt.
    """

    tokens: Tensor
    positions: Tensor
    angles: Tensor

    def __init__(self, weights: Weights, size: tuple[int, int], start: int) -> None:
        """`size` is the batch and the tokens a row; `start` is the first position."""
        super().__init__()
        shape, (batch, count) = weights.shape, size
        self.weights, self.start, self.decodes = weights, start, count == 1
        self.run_layer: Callable[..., Tensor] = Layer.forward
        room = max(count, SHORTEST_CACHE)
        self.caches = torch.nn.ModuleList(
            Cache(shape, batch, room) for _ in range(shape.layers)
        )
        speeds = 10000.0 ** (-torch.arange(0, shape.head_size, 2) / shape.head_size)
        self.register_buffer("angles", torch.arange(room)[:, None] * speeds)
        self.register_buffer("tokens", torch.randint(shape.vocabulary, size))
        self.register_buffer("positions", start + torch.arange(count))

    def rewind(self) -> None:
        self.tokens[:, -1] = 1
        if self.decodes:
            self.positions.fill_(self.start)

    def forward(self) -> None:
        angles, visible = self.angles[self.positions], None
        if self.decodes:
            slots = torch.arange(len(self.angles), device=angles.device)
            visible = (slots <= self.positions).view(1, 1, 1, -1)
        x, turns = self.weights.embedding[self.tokens], (angles.cos(), angles.sin())
        for layer, cache in zip(self.weights.layers, self.caches, strict=True):
            x = self.run_layer(layer, x, cache, self.positions, turns, visible)
        last = norm(x[:, -1], self.weights.norm)
        self.tokens[:, -1] = functional.linear(last, self.weights.head).argmax(-1)
        if self.decodes:
            self.positions.add_(1)
