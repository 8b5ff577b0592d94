"""The Python values that go into a step and come out of it."""

import copy
import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, TypeGuard, TypeVar

import torch
from torch.utils._pytree import tree_flatten, tree_map

T = TypeVar("T")

# A host tensor with up to this many elements counts as plain numbers.
SMALL_TENSOR = 64
# Two values of one of these types do the same in a step if they print the same.
SCALARS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device}
)


def is_same(old: Any, new: Any) -> bool:
    """Whether they are one object, or equal scalars, or tuples of such."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return type(old) in SCALARS and repr(old) == repr(new)


@cache
def dispatches(kind: type[torch.Tensor]) -> bool:
    """Whether a kind of tensor carries out its operations itself, as quantised weights do."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dense(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor with one storage."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not value.is_nested
        and not dispatches(type(value))
    )


def map_tensors(change: Callable[[torch.Tensor], Any], value: T) -> T:
    """Rebuilds `value`, going into tuples, lists, dicts and dataclasses."""
    mapped: Any = value
    if isinstance(value, torch.Tensor):
        mapped = change(value)
    elif type(value) not in SCALARS:
        mapped = tree_map(lambda leaf: _map_leaf(change, leaf), value)
    return mapped  # type: ignore[no-any-return]


def _map_leaf(change: Callable[[torch.Tensor], Any], leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return change(leaf)
    if isinstance(leaf, type) or not dataclasses.is_dataclass(leaf):
        return leaf
    mapped = copy.copy(leaf)
    for field in dataclasses.fields(leaf):
        object.__setattr__(mapped, field.name, map_tensors(change, getattr(leaf, field.name, None)))
    return mapped


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found


def copied(results: T) -> T:
    """Results that no later step can overwrite."""
    return map_tensors(torch.Tensor.clone, results)


def outline(results: Any) -> str:
    """The structure of a step's results, and the numbers among them."""
    leaves, structure = tree_flatten(results)
    texts = [repr(leaf) if type(leaf) in SCALARS else type(leaf).__name__ for leaf in leaves]
    return f"{', '.join(texts)} in {structure.num_nodes} parts"
