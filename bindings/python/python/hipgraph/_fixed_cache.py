"""A copy of fixed size of the cache that `generate` makes, so that a decode step can be replayed.

`generate` keeps its own growing cache, and prefill is untouched. After each step, the growing
cache's tensors become views of the fixed ones, so it holds just what it would have held. Whoever
replaces them, as beam search does, causes a new copy.
"""

import copy
import weakref
from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any, Literal, NamedTuple

import torch

from ._values import SCALARS

# transformers' classes whose workings the fixed cache knows.
_CACHES = {"DynamicCache", "EncoderDecoderCache"}
_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
}
# Attributes that differ between caches that one fixed cache can serve.
_INCIDENTAL = {"cumulative_length", "_is_user_defined", "layer_class_to_replicate"}


class Unsupported(Exception):
    """The text says what the model or the call has that cannot be replayed."""


class Slot(NamedTuple):
    """Where a cache keeps one tensor."""

    holder: dict[Any, Any]
    key: Any
    # Keys and values grow with the text, or have the encoder's length. Other state has one size.
    kind: Literal["growing", "encoder", "state"]
    layer: Any

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = self.holder[self.key]
        return tensor


class Contents:
    """What a growing cache holds at one moment."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self.slots: list[Slot] = []
        self._facts: list[Hashable] = []
        self._add(cache, "growing")
        lengths = {it.layer.get_seq_length() for it in self.slots if it.kind == "growing"}
        if len(lengths) > 1:
            raise Unsupported("its cache has layers of different lengths")
        # `None` for a model with no attention.
        self.length: int | None = next(iter(lengths), None)
        self.facts = tuple(self._facts)

    @property
    def windows(self) -> set[int]:
        layers = (slot.layer for slot in self.slots if slot.kind == "growing")
        return {layer.sliding_window for layer in layers if layer.is_sliding}

    def _add(self, part: Any, kind: Literal["growing", "encoder"]) -> None:
        name = type(part).__name__
        if name not in _CACHES | _LAYERS or type(part).__module__ != "transformers.cache_utils":
            raise Unsupported(f"its cache is or has a `{name}`")
        if getattr(part, "offloading", False) or getattr(part, "record_past", False):
            raise Unsupported("its cache is offloaded, or can be rolled back")
        self._facts.append(name)
        for holder, key, value in _entries(vars(part)):
            if key in _INCIDENTAL:
                continue
            if key in ("self_attention_cache", "cross_attention_cache"):
                self._add(value, "growing" if key.startswith("self") else "encoder")
            elif key == "layers":
                for layer in value:
                    self._add(layer, kind)
            elif isinstance(value, torch.Tensor) and name in _LAYERS:
                is_attention = key in ("keys", "values")
                shape = value.shape[:-2] + value.shape[-1:] if is_attention else value.shape
                self.slots.append(Slot(holder, key, kind if is_attention else "state", part))
                self._facts.append((key, shape, value.dtype, value.device))
            elif type(value) in SCALARS:
                self._facts.append((key, value))
            else:
                raise Unsupported(f"its cache has an attribute `{key}`")


def _entries(holder: dict[Any, Any]) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
    for key, value in holder.items():
        if isinstance(value, dict):
            yield from _entries(value)
        else:
            yield holder, key, value


class _FixedLayer:
    """Overrides an attention layer, to write each token into tensors of the full size.

    A sliding layer keeps all positions too, and the model's mask hides those outside its window.
    """

    is_compileable = True
    keys: torch.Tensor
    values: torch.Tensor
    # On the device: the length before this step, and after it.
    lengths: torch.Tensor
    is_written: bool

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        if self.is_written:
            raise Unsupported("it writes a layer of its cache twice in a step")
        position = self.lengths[:1]
        self.is_written = True
        return self.keys.index_copy_(-2, position, keys), self.values.index_copy_(
            -2, position, values
        )

    def get_seq_length(self) -> torch.Tensor:
        return self.lengths[int(self.is_written)]

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.keys.shape[-2], 0


@cache
def _fixed_kind(kind: type) -> type:
    """With a second base, Python would not let a layer change to this class."""
    overrides = {name: it for name, it in vars(_FixedLayer).items() if not name.startswith("_")}
    return type(kind.__name__, (kind,), overrides | {"__module__": kind.__module__})


def _structural_copy(value: Any) -> Any:
    """New caches, layers, lists and dicts, around the same tensors."""
    if isinstance(value, dict):
        return {key: _structural_copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_structural_copy(item) for item in value]
    if type(value).__name__ in _CACHES | _LAYERS:
        value = copy.copy(value)
        value.__dict__ = _structural_copy(vars(value))
    return value


def fixed_shape(slot: Slot, capacity: int, encoder_capacity: int) -> tuple[int, ...]:
    shape = slot.tensor.shape
    length = capacity if slot.kind == "growing" else encoder_capacity
    return shape if slot.kind == "state" else (*shape[:-2], length, shape[-1])


class FixedCache:
    def __init__(self, contents: Contents, capacity: int, encoder_capacity: int) -> None:
        self.cache = _structural_copy(contents.cache)
        self.tensors: list[torch.Tensor] = []
        slots = Contents(self.cache).slots
        self.lengths = torch.zeros(2, dtype=torch.long, device=slots[0].tensor.device)
        for slot in slots:
            tensor = slot.tensor.new_zeros(fixed_shape(slot, capacity, encoder_capacity))
            slot.holder[slot.key] = tensor
            self.tensors.append(tensor)
        self.layers = [it.layer for it in slots if it.kind == "growing" and it.key == "keys"]
        for layer in self.layers:
            layer.__class__ = _fixed_kind(layer.__class__)
            layer.lengths, layer.is_written = self.lengths, False
            vars(layer).pop("cumulative_length", None)
        # transformers makes a mask for one token only if every layer says this, even an unused one.
        for layer in getattr(self.cache, "self_attention_cache", self.cache).layers:
            vars(layer)["is_compileable"] = True


class Link:
    """Keeps one growing cache and a fixed cache alike, from one step to the next."""

    def __init__(self, contents: Contents, fixed: FixedCache, is_new_text: bool) -> None:
        """Copies the cache into the fixed cache."""
        self.length, self._fixed = contents.length or 0, fixed
        self._cache, self._slots = weakref.ref(contents.cache), contents.slots
        self._expected = [slot.tensor for slot in self._slots]
        if is_new_text:  # A mask does not hide a NaN that an earlier text has left.
            torch._foreach_zero_(fixed.tensors)
        for slot, tensor in zip(self._slots, fixed.tensors):
            if slot.kind != "state":
                held = slot.tensor.shape[-2]
                tensor = tensor.narrow(
                    -2, self.length - held if slot.kind == "growing" else 0, held
                )
            tensor.copy_(slot.tensor)
        torch.arange(self.length, self.length + 2, out=fixed.lengths)

    def is_of(self, cache: Any) -> bool:
        return self._cache() is cache

    def is_intact(self) -> bool:
        return all(it.holder[it.key] is old for it, old in zip(self._slots, self._expected))

    def advance(self) -> None:
        """Shows the growing cache the token that a step has written into the fixed cache."""
        self.length += 1
        self._fixed.lengths.add_(1)
        for at, ((holder, key, kind, layer), tensor) in enumerate(
            zip(self._slots, self._fixed.tensors)
        ):
            if kind == "growing":
                held = self.length
                if layer.is_sliding:
                    held, layer.cumulative_length = min(held, layer.sliding_window - 1), held
                tensor = tensor.narrow(-2, self.length - held, held)
            if kind != "encoder":
                holder[key] = self._expected[at] = tensor

    def cut(self) -> None:
        """Gives the growing cache memory of its own, if anybody still has it."""
        if self._cache() is None:
            return
        for slot, tensor in zip(self._slots, self._fixed.tensors):
            held = slot.holder[slot.key]
            if held is not None and held.untyped_storage() is tensor.untyped_storage():
                slot.holder[slot.key] = held.clone()
