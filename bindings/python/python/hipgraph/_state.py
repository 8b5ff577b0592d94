"""The Python state that a step can reach, as it was when the step last ran.

A replay skips the step's code, so it is right only while that state stays as it was. The search
starts at the function and its arguments. In users' code it follows the variables and attributes
that the code names. It does not read libraries' code, and so follows all of their objects'
attributes.
"""

import gc
import os
import pickle
import random
import sys
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from operator import length_hint
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ._interrupts import no_collection
from ._names import names_in
from ._snapshot import MISSING, Change, Snapshot
from ._values import SCALARS, SMALL_TENSOR, is_dense

# Their objects are not looked into, but for containers and PyTorch's modules.
_OPAQUE = {"torch", "triton", "numpy", "hipgraph", "logging", "typing"}
_LIBRARIES = _OPAQUE | sys.stdlib_module_names | {"transformers"}
# A class with no other base from a library has no code but the user's.
_PLAIN_BASES = {"object", "Module", "SimpleNamespace", "Namespace", "Generic", "Protocol", "ABC"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MEMBERS = ("_parameters", "_buffers", "_modules")
# What Python and `torch.nn.Module` use without the step naming it.
_IMPLICIT = {
    *("__call__", "__getattr__", "__getitem__", "__setitem__", "__len__", "__bool__", "__index__"),
    *("__iter__", "__next__", "__enter__", "__exit__", "__wrapped__", "forward", "training"),
    *_MEMBERS,
    *_HOOKS,
}
# The rest of what every module has, which no forward pass depends on.
_BOOKKEEPING = frozenset(vars(torch.nn.Module()).keys() - _IMPLICIT)
_CACHED_FUNCTION = type(names_in)
_LARGEST_ARRAY = 1 << 20
_NUMPYS_GENERATORS = ("RandomState", "Generator")


class Transparent:
    """Marks those of this package's objects that a step uses, and that must be looked into."""


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class _Scope(NamedTuple):
    """An object of the user's, whose attributes are followed once some code names them."""

    owner: Any
    attributes: Mapping[str, Any]
    name: str
    followed: set[str]


class State(Snapshot):
    def __init__(self, roots: list[tuple[Any, str]], device: torch.device) -> None:
        """`roots` are values, each with its name in messages. `device` is the engine's."""
        super().__init__()
        self._device = device
        self.tensors: list[torch.Tensor] = []
        self._names: list[str] = []
        self._pending = roots[::-1]
        self._seen: dict[Any, Any] = {}
        self._scopes: list[_Scope] = []
        self._named = set(_IMPLICIT)
        self._computes_names = False
        # A module's hooks are usually none. They are looked at only once one has been made.
        self._no_hooks, self._hooks_made = Snapshot(), RemovableHandle.next_id
        for kind in _HOOKS:
            self._pending.append((vars(torch.nn.modules.module)[f"_global{kind}"], "global hooks"))
        with no_collection():  # So many new objects would bring on a full one.
            while self._pending:
                while self._pending:
                    self._visit(*self._pending.pop())
                for scope in self._scopes:
                    self._follow_named(scope)
            self.add_layouts(self._names, self.tensors)
        del self._seen, self._scopes, self._named

    def changes(self) -> list[Change]:
        made = RemovableHandle.next_id
        if made != self._hooks_made and (added := self._no_hooks.changes()):
            return added
        self._hooks_made = made
        return super().changes()

    def add_tensor(self, tensor: torch.Tensor, name: str) -> None:
        self.tensors.append(tensor)
        self._names.append(name)
        if tensor.is_cpu and tensor.device != self._device and tensor.numel() <= SMALL_TENSOR:
            self.add_measure(name, lambda: repr(tensor.tolist()))
        self.add_measure(name, tensor.data_ptr, of_tensor=True)

    def _follow(self, value: Any, name: str) -> None:
        if type(value) is OrderedDict and not value and name.endswith(_HOOKS):
            self._no_hooks.add_contents(name, value)
        elif type(value) not in SCALARS and value is not MISSING:
            self._pending.append((value, name))

    def _follow_slot(self, name: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._follow(self.add_slot(name, read, write), name)

    def _follow_named(self, scope: _Scope) -> None:
        owner, attributes, name, followed = scope
        keys = attributes.keys() & self._named
        if self._computes_names:
            keys |= {key for key, it in attributes.items() if type(it) in SCALARS or is_dense(it)}
        write = attributes.__setitem__ if isinstance(attributes, dict) else partial(setattr, owner)
        for key in sorted(keys - followed):
            followed.add(key)
            read = partial(attributes.get, key, MISSING)
            self._follow_slot(f"{name}.{key}", read, partial(write, key))

    def _visit(self, value: Any, name: str) -> None:
        if type(value) in SCALARS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if kind in _HOLDERS:
            for part in _HOLDERS[kind]:
                self._follow(getattr(value, part), "self" if part == "__self__" else name)
        elif kind is FunctionType:
            self._visit_function(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, ModuleType):
            self._visit_module(value, name)
        else:
            self._visit_contents(value, name)
            self._visit_attributes(value, name)

    def _visit_module(self, module: ModuleType, name: str) -> None:
        if _package(module.__name__) not in _LIBRARIES:
            self._scopes.append(_Scope(module, vars(module), name, set()))
        elif module is os:
            self._follow(os.environ, "os.environ")
        elif module is random:
            self._follow(vars(random)["_inst"], "random")
        elif module.__name__ == "numpy.random":
            self._follow(module.mtrand._rand, "numpy.random")
        elif module.__name__ == "numpy" and "random" in self._named:
            self._follow(module.random, name)

    def _visit_function(self, function: FunctionType) -> None:
        self._follow(vars(function).get("__wrapped__"), function.__name__)
        code, variables = function.__code__, function.__globals__
        if _package(variables.get("__name__")) in _LIBRARIES:
            # Users patch the functions that a layer calls, to put in kernels of their own.
            for name in sorted(names_in(code).globals if code.co_name == "forward" else ()):
                if callable(variables.get(name)):
                    self._follow_global(function, name)
            return
        names = names_in(code)
        self._named |= names.attributes
        self._computes_names |= names.is_open
        self._scopes.append(_Scope(function, vars(function), function.__name__, set()))
        self._follow((function.__defaults__, function.__kwdefaults__), "a default argument")
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            write = partial(setattr, cell, "cell_contents")
            self._follow_slot(name, partial(cell_value, cell), write)
        for name in sorted(names.globals):
            self._follow_global(function, name)

    def _follow_global(self, function: FunctionType, name: str) -> None:
        variables = function.__globals__
        if self._seen.setdefault((id(variables), name), function) is function:
            read = partial(variables.get, name, MISSING)
            self._follow_slot(name, read, partial(variables.__setitem__, name))

    def _visit_class(self, kind: type) -> None:
        if _package(kind.__module__) in _LIBRARIES:
            if issubclass(kind, torch.nn.Module):  # Users patch a layer's `forward`.
                read = partial(vars(kind).get, "forward", MISSING)
                self._follow_slot(
                    f"{kind.__name__}.forward", read, partial(setattr, kind, "forward")
                )
                self._follow(kind.__bases__, "")
            return
        self._scopes.append(_Scope(kind, vars(kind), kind.__name__, set()))
        self._follow(kind.__bases__, "")
        # A library calls the methods that override its own.
        for base in _library_bases(kind):
            self._named |= (vars(kind).keys() & vars(base).keys()) - {"__init__"}

    def _visit_contents(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            if is_dense(value) and not torch.nn.parameter.is_lazy(value):
                self.add_tensor(value, name)
        elif issubclass(kind, dict):
            self.add_contents(name, value)
            for key, item in dict.items(value):
                if type(item) not in SCALARS:
                    self._follow(item, f"{name}[{key!r}]")
        elif issubclass(kind, list | tuple | deque | set):
            if issubclass(kind, list):
                self.add_contents(name, value)
            elif not issubclass(kind, tuple):
                self.add_items(name, value)
            for index, item in enumerate(value):
                if type(item) not in SCALARS:
                    self._follow(item, f"{name}[{index}]")
        elif kind is ContextVar:
            self._follow_slot(name, partial(value.get, MISSING), value.set)
        elif kind is _CACHED_FUNCTION:
            # It may learn more results, but must keep those that it has.
            held = _cached_results(value)
            self.add_measure(name, lambda: held.keys() <= _cached_results(value).keys())
            self._pending += [(result, f"{name}()") for result in held.values()]
        elif measure := _measure_of(value):
            self.add_measure(name, measure)

    def _visit_attributes(self, value: Any, name: str) -> None:
        kind: type = type(value)
        attributes = getattr(value, "__dict__", {})
        is_wrapper = issubclass(kind, torch.Tensor) and not is_dense(value)
        is_open = is_wrapper or issubclass(kind, torch.nn.Module | Transparent)
        if _package(kind.__module__) in _OPAQUE and not is_open:
            self._follow(attributes.get("__wrapped__"), name)
            return
        self._follow(kind, "")
        for key in _slots(kind):
            self._follow_slot(
                f"{name}.{key}",
                partial(getattr, value, key, MISSING),
                partial(object.__setattr__, value, key),
            )
        if not hasattr(value, "__dict__"):
            return
        if not _library_bases(kind):
            self._scopes.append(_Scope(value, attributes, name, set()))
            self.add_new_keys(name, attributes, self._named)
            return
        self.add_contents(name, attributes, are_attributes=True)
        # PyTorch's own layers would not notice a first parameter, buffer or child.
        is_layer = kind.__module__.startswith("torch.nn.") and "container" not in kind.__module__
        for key, item in attributes.items():
            is_idle = key in _BOOKKEEPING or (is_layer and key in _MEMBERS and not item)
            if type(item) not in SCALARS and not is_idle:
                self._follow(item, f"{name}.{key}")


# Objects that only stand for others, and the attributes that hold those.
_HOLDERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _measure_of(value: Any) -> Callable[[], object] | None:
    """Something that changes with an object whose state is not in Python attributes."""
    kind = type(value)
    package = _package(kind.__module__)
    if kind in (array, bytearray) or (package, kind.__name__) == ("numpy", "ndarray"):
        is_small = (value.size if package == "numpy" else len(value)) <= _LARGEST_ARRAY
        return getattr(value, "tobytes", partial(bytes, value)) if is_small else None
    if kind is random.Random or (package == "numpy" and kind.__name__ in _NUMPYS_GENERATORS):
        return partial(pickle.dumps, value)
    if kind is GeneratorType:
        return partial(_progress, value)
    if issubclass(kind, Iterator) and package in ("builtins", "itertools"):
        return lambda: (repr(value), length_hint(value))
    if issubclass(kind, torch.jit.ScriptModule):
        return lambda: [value.training, *(it.data_ptr() for it in value.state_dict().values())]
    return None


def _cached_results(function: Any) -> dict[int, Any]:
    """By id, and among other things. Only the garbage collector is shown them."""
    parts = (it.values() if type(it) is dict else [it] for it in gc.get_referents(function))
    return {id(item): item for part in parts for item in part}


def _progress(generator: "GeneratorType[Any, Any, Any]") -> object:
    frame = generator.gi_frame
    variables = frame.f_locals.values() if frame else ()
    return frame and frame.f_lasti, [repr(it) for it in variables if type(it) in SCALARS]


@lru_cache(maxsize=1024)
def _library_bases(kind: type) -> list[type]:
    in_libraries = (base for base in kind.__mro__ if _package(base.__module__) in _LIBRARIES)
    return [base for base in in_libraries if base.__name__ not in _PLAIN_BASES]


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    classes = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [key for it in classes for key in it if isinstance(it[key], MemberDescriptorType)]
