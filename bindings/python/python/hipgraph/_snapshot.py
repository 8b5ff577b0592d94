"""Remembers Python values, says which have changed, and puts them back."""

import reprlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import TensorGuards

from . import _native
from ._values import SCALARS, is_same

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()


class Change(NamedTuple):
    name: str
    old: Any
    new: Any
    # Whether the values are only the address or the shape of a tensor.
    of_tensor: bool = False

    @property
    def is_drop(self) -> bool:
        """Whether the user has merely let go of something."""
        return (self.new is MISSING or self.new is None) and type(self.old) not in SCALARS

    @property
    def is_of_scalars(self) -> bool:
        return type(self.old) in SCALARS and type(self.new) in SCALARS

    @property
    def reason(self) -> str:
        if isinstance(self.old, torch.Tensor) and isinstance(self.new, torch.Tensor):
            return "replaced_tensor" if self.old.shape == self.new.shape else "growing_cache"
        is_tensor = self.of_tensor or isinstance(self.old, torch.Tensor | torch.nn.Module)
        return "replaced_tensor" if is_tensor else "host_value"

    def __str__(self) -> str:
        if self.reason == "growing_cache":
            return f"`{self.name}` had shape {[*self.old.shape]}, then {[*self.new.shape]}"
        if self.reason == "replaced_tensor":
            return f"`{self.name}` was replaced"
        if self.is_of_scalars:
            return f"`{self.name}` was {reprlib.repr(self.old)}, then {reprlib.repr(self.new)}"
        return f"`{self.name}` changed"


class _Entry(NamedTuple):
    changes: Callable[[], Iterator[Change]]
    restore: Callable[[], object] = lambda: None


class Snapshot:
    def __init__(self) -> None:
        # The watch quickly names the entries that may have changed, and only those are looked at.
        self._watch = _native.Watch()
        self._entries: list[_Entry] = []

    def changes(self) -> list[Change]:
        return [it for at in self._watch.changed() for it in self._entries[at].changes()]

    def restore(self) -> None:
        for at in self._watch.changed():
            self._entries[at].restore()

    def add_slot(self, name: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> Any:
        """A variable or an attribute. Returns its value."""
        old = read()

        def changes() -> Iterator[Change]:
            if not is_same(old, new := read()):
                yield Change(name, old, new)

        self._watch.add_call(read, old, False)
        self._entries.append(_Entry(changes, lambda: old is MISSING or write(old)))
        return old

    def add_measure(self, name: str, read: Callable[[], Any], of_tensor: bool = False) -> None:
        """Something that is worked out from an object, such as a tensor's address."""
        old = read()
        self._watch.add_call(read, old, True)
        self._entries.append(_Entry(lambda: iter([Change(name, (old,), (read(),), of_tensor)])))

    def add_layouts(self, names: list[str], tensors: list[torch.Tensor]) -> None:
        """Shapes, strides and dtypes, which PyTorch compares in one call."""

        def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
            return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad

        def changes() -> Iterator[Change]:
            return (
                Change(name, was, layout(it), True) for name, it, was in old if layout(it) != was
            )

        old = [*zip(names, tensors, map(layout, tensors))]
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._watch.add_call(partial(guards.check, *tensors), True, False)
        self._entries.append(_Entry(changes))

    def add_contents(
        self, name: str, container: dict[Any, Any] | list[Any], are_attributes: bool = False
    ) -> None:
        def contents() -> dict[Any, Any]:
            if isinstance(container, list):
                return dict(enumerate(container))
            return dict(dict.items(container))

        def changes() -> Iterator[Change]:
            new = contents()
            for key in old | new:
                was, now = old.get(key, MISSING), new.get(key, MISSING)
                if not is_same(was, now):
                    yield Change(
                        f"{name}.{key}" if are_attributes else f"{name}[{key!r}]", was, now
                    )

        def restore() -> None:
            container.clear()
            if isinstance(container, list):
                container.extend(old.values())
            else:
                for key, value in old.items():
                    container[key] = value

        old = contents()
        self._watch.add_contents(container)
        self._entries.append(_Entry(changes, restore))

    def add_items(self, name: str, items: set[Any] | deque[Any]) -> None:
        held = [*items]  # So that their ids stay their own.
        self.add_measure(name, lambda: [*map(id, items), len(held)])

    def add_new_keys(self, name: str, attributes: dict[str, Any], named: set[str]) -> None:
        """Attributes that an object does not have yet, and that code has `named`."""
        old = set(attributes)

        def added() -> list[str]:
            return sorted((attributes.keys() - old) & named)

        def changes() -> Iterator[Change]:
            return (Change(f"{name}.{key}", MISSING, attributes[key]) for key in added())

        self._watch.add_call(attributes.__len__, len(old), True)
        self._entries.append(_Entry(changes, lambda: [attributes.pop(key) for key in added()]))
