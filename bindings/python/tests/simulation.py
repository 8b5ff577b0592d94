"""Stands in for a GPU, so that all but `_gpu.py` is tested without one.

The Rust engine is the real one, on its CPU back end, and decides everything. A capture here notes
the operations on CPU tensors and undoes their effects. A replay repeats them with the same memory
and scalars, and without the step's Python code, so it goes stale just as a graph does.
"""

import threading
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from hipgraph import _gpu, _native


@dataclass(frozen=True)
class View:
    storage: int
    dtype: torch.dtype
    layout: tuple


class Recording(TorchDispatchMode):
    """Serves as a capture's pool too."""

    def __init__(self):
        super().__init__()
        self.operations, self.storages, self.numbers = [], [], weakref.WeakKeyDictionary()
        self.made, self.overwritten = {}, {}

    def view(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self.numbers:
            self.numbers[storage] = len(self.storages)
            self.storages.append(weakref.ref(storage))
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return View(self.numbers[storage], tensor.dtype, layout)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            constant, result = args[0].clone(), args[0]
            self.made[self.view(result).storage] = result.nbytes
            self.operations.append((constant.clone, ((), {}), [self.view(result)]))
            return result
        operands = tree_map_only(torch.Tensor, self.view, (args, kwargs))
        named = dict(zip((it.name for it in func._schema.arguments), args), **kwargs)
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in tree_leaves(named[argument.name]):
                    number = self.view(tensor).storage
                    if number not in self.made and number not in self.overwritten:
                        self.overwritten[number] = tensor.untyped_storage().clone()
        known = len(self.storages)
        result = func(*args, **kwargs)
        views = [self.view(it) for it in tree_leaves(result) if isinstance(it, torch.Tensor)]
        self.made |= {
            it.storage: self.storages[it.storage]().nbytes() for it in views if it.storage >= known
        }
        if not func.is_view:
            self.operations.append((func, operands, views))
        return result

    def undo(self):
        for number, contents in self.overwritten.items():
            if (storage := self.storages[number]()) is not None:
                storage.copy_(contents)
        for number in self.made:
            if (storage := self.storages[number]()) is not None:
                storage.fill_(0xFF)

    def bytes(self):
        return sum(self.made.values())

    @torch.inference_mode()
    def replay(self):
        fresh = {}

        def load(view):
            storage = fresh.get(view.storage, self.storages[view.storage]())
            assert storage is not None, "the graph uses memory that was freed"
            return torch.empty(0, dtype=view.dtype).set_(storage, *view.layout)

        for func, operands, views in self.operations:
            args, kwargs = tree_map_only(View, load, operands)
            results = [
                it for it in tree_leaves(func(*args, **kwargs)) if isinstance(it, torch.Tensor)
            ]
            for view, tensor in zip(views, results, strict=True):
                if view.storage in self.made:
                    fresh.setdefault(view.storage, tensor.untyped_storage())
        for number, contents in fresh.items():
            if (storage := self.storages[number]()) is not None:
                storage.copy_(contents)


class SimulatedGpu:
    capturing_thread = None

    def __init__(self, _device, max_entries, max_bytes):
        self.device, self.stream = torch.device("cpu"), _native.Stream("cpu", 0)
        self.native = _native.Engine(self.stream, lambda: None, max_entries, max_bytes)
        self.rehearsing, self.tidy = nullcontext, self.stream.synchronize
        self.meet_caller = self.close = lambda: None

    def launch(self, queue_graph):
        memory = queue_graph()
        if memory is not None:
            memory.pool.replay()
        return memory

    @contextmanager
    def capturing(self):
        recording = Recording()
        SimulatedGpu.capturing_thread = threading.get_ident()
        try:
            with recording:
                yield recording
        finally:
            SimulatedGpu.capturing_thread = None
            recording.undo()


def install(monkeypatch):
    monkeypatch.setattr(_gpu, "open_gpu", SimulatedGpu)
    for module, name in [(_gpu, "is_capturing"), (torch.cuda, "is_current_stream_capturing")]:
        monkeypatch.setattr(
            module, name, lambda: SimulatedGpu.capturing_thread == threading.get_ident()
        )
