"""A transformers model's forward pass for one token, brought to the fixed shapes of a bucket."""

import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_flatten

from ._attention import attention_by_gemm
from ._fixed_cache import Contents, FixedCache, Link, Unsupported, fixed_shape
from ._plan import ModelStep
from ._values import SCALARS

_SMALLEST_CAPACITY = 128
_SMALLEST_ENCODER_CAPACITY = 32


class Shape(NamedTuple):
    batch: int
    # The positions of the fixed cache. 0 for a model with no attention.
    capacity: int
    encoder_capacity: int


def _round_up(length: int, smallest: int) -> int:
    """To a power of two, or past 1,024 to one and a half times one."""
    power = max(smallest, 1 << (length - 1).bit_length())
    between = power * 3 // 4
    return between if 1024 < length <= between else power


class Inputs:
    """Reads and pads the arguments that `generate` passes to one model's `forward`."""

    def __init__(self, model: Any) -> None:
        prefix = "decoder_" * model.config.is_encoder_decoder
        self._ids, self._mask = f"{prefix}input_ids", f"{prefix}attention_mask"
        self._takes_mask = self._mask in inspect.signature(model.forward).parameters
        self._encodes_text = model.main_input_name == "input_ids"
        config = model.config.get_text_config(decoder=True)
        self._positions = getattr(config, "max_position_embeddings", None) or 0

    def cache_name(self, inputs: dict[str, Any]) -> str | None:
        """`None` unless the pass is of one token, with a cache."""
        ids = inputs.get(self._ids)
        if ids is None or ids.shape[1:] != (1,):
            return None
        return next((name for name in inputs if hasattr(inputs[name], "reorder_cache")), None)

    def shape(self, inputs: dict[str, Any], length: int | None, more_tokens: int) -> Shape:
        """The bucket for a cache of `length` that is expected to grow by `more_tokens`."""
        capacity = encoder_capacity = 0
        if length is not None:
            capacity = _round_up(length + more_tokens, _SMALLEST_CAPACITY)
            if length < self._positions:  # Some models' tables end there.
                capacity = min(capacity, self._positions)
        if (encoded := inputs.get("encoder_outputs")) is not None:
            encoder_capacity = encoded[0].shape[1]
            mask = inputs.get("attention_mask")
            if self._encodes_text and (mask is None or mask.shape == encoded[0].shape[:2]):
                # There is always some padding, so that the trial shows whether the mask hides it.
                encoder_capacity = _round_up(encoder_capacity + 1, _SMALLEST_ENCODER_CAPACITY)
        return Shape(len(inputs[self._ids]), capacity, encoder_capacity)

    def padded(
        self, inputs: dict[str, Any], cache_name: str, length: int, shape: Shape
    ) -> dict[str, Any]:
        """The arguments that are copied in at each step."""
        arguments = inputs.copy()
        del arguments[cache_name]
        if (kinds := inputs.get("mm_token_type_ids")) is not None:  # It may cover the whole text.
            arguments["mm_token_type_ids"] = kinds[:, -1:]
        ids, mask = inputs[self._ids], inputs.get(self._mask)
        if mask is None:
            if shape.capacity and self._takes_mask:
                arguments[self._mask] = ids.new_ones(shape.batch, shape.capacity)
        elif not shape.capacity and isinstance(mask, torch.Tensor):
            arguments[self._mask] = mask[:, -1:]
        elif shape.capacity:
            if getattr(mask, "shape", None) != (shape.batch, length + 1):
                raise Unsupported("its attention mask is not one row as long as its cache")
            # Causality hides the later positions, and recurrent layers look at the last column.
            arguments[self._mask] = pad(mask, (0, shape.capacity - length - 1), value=1)
        encoded = arguments.pop("encoder_outputs", None)
        if encoded is not None and (padding := shape.encoder_capacity - encoded[0].shape[1]):
            mask = inputs.get("attention_mask")
            mask = ids.new_ones(encoded[0].shape[:2]) if mask is None else mask
            arguments["attention_mask"] = pad(mask, (0, padding))
        return arguments


def outline_of(arguments: dict[str, Any]) -> Hashable:
    """What one graph cannot vary, but for the lengths of the masks, which the `Shape` gives."""
    facts: list[Hashable] = []
    for name, value in arguments.items():
        leaves = (
            [value]
            if isinstance(value, torch.Tensor) or type(value) in SCALARS
            else tree_flatten(value)[0]
        )
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor):
                is_mask = name in ("attention_mask", "decoder_attention_mask")
                facts.append((name, leaf.dtype, None if is_mask else leaf.shape))
            elif type(leaf) in SCALARS:
                facts.append((name, leaf))
            else:
                raise Unsupported(f"its argument `{name}` is a `{type(leaf).__name__}`")
    return tuple(facts)


def fixed_bytes(contents: Contents, shape: Shape) -> int:
    return sum(
        math.prod(fixed_shape(slot, shape.capacity, shape.encoder_capacity)) * slot.tensor.itemsize
        for slot in contents.slots
    )


class DecodeStep(ModelStep):
    """The forward pass on a fixed cache. Only its bucket keeps it, so eviction frees both."""

    def __init__(
        self,
        forward: Callable[..., Any],
        contents: Contents,
        cache_name: str,
        encoded: Any,
        shape: Shape,
        models_tensors: list[torch.Tensor],
    ) -> None:
        self._models_addresses = frozenset(it.untyped_storage().data_ptr() for it in models_tensors)
        self._forward, self.bytes = forward, fixed_bytes(contents, shape)
        self._fixed = FixedCache(contents, shape.capacity, shape.encoder_capacity)
        self._fixed_inputs = {cache_name: self._fixed.cache}
        if encoded is not None:
            states = encoded[0].new_zeros(shape.batch, shape.encoder_capacity, encoded[0].shape[2])
            self._fixed_inputs["encoder_outputs"] = type(encoded)(last_hidden_state=states)
            self.bytes += states.nbytes

    def link(self, contents: Contents, encoded: Any, is_new_text: bool) -> Link:
        """Copies in the growing cache, and the encoder's output if the model has one."""
        if encoded is not None and is_new_text:
            states = self._fixed_inputs["encoder_outputs"][0]
            states.zero_()[:, : encoded[0].shape[1]] = encoded[0]
        return Link(contents, self._fixed, is_new_text)

    def before_write(self, tensor: torch.Tensor) -> None:
        """A trial could not be undone if it changed the model."""
        if tensor.numel() and tensor.untyped_storage().data_ptr() in self._models_addresses:
            raise Unsupported("it keeps state outside its cache")

    def __call__(self, **arguments: Any) -> tuple[type, str, dict[str, Any]]:
        """Returns the class of the output, its name for the cache, and its other fields."""
        try:
            with attention_by_gemm():
                output = self._forward(**arguments, **self._fixed_inputs)
            if not all(layer.is_written for layer in self._fixed.layers):
                raise Unsupported("it does not write each layer of its cache in each step")
        finally:
            for layer in self._fixed.layers:
                layer.is_written = False
        fields = {name: it for name, it in output.items() if not name.startswith("encoder_")}
        name = next((name for name in fields if fields[name] is self._fixed.cache), None)
        if name is None:
            raise Unsupported("it does not return the cache that it was given")
        del fields[name]
        return type(output), name, fields
