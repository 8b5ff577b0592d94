"""A bucket's step as it was rehearsed or captured, and whether a later call is still the same.

A rehearsal is an eager step under a trace. It finds what no graph could repeat before a capture
meets it, since that would leave the step half done, and on HIP could ruin the stream.
"""

from typing import Any, NamedTuple

import torch

from ._arguments import Arguments, is_input
from ._call import Call, parts_of, settings
from ._gpu import Gpu, Pool
from ._hazard import Hazard, failed_capture, here, may_be_the_captures
from ._interrupts import HeldInterrupts
from ._native import Error
from ._snapshot import MISSING, Change
from ._state import State, Transparent
from ._trace import Operation, Refusal, Trace
from ._values import copied, is_dense, is_same, tensors_in


class ModelStep(Transparent):
    """A step of `accelerate`'s. All its model's state is watched, so it needs fewer checks."""

    # The memory that nothing but its bucket keeps, and that `max_bytes` must count.
    bytes = 0

    def before_write(self, tensor: torch.Tensor) -> None:
        """May raise, to keep an operation of the step from writing `tensor`."""


class Memory(NamedTuple):
    """All that a graph uses. The engine keeps it until the graph's last replay has ended."""

    pool: Pool
    storages: list[torch.UntypedStorage]


class Graph(NamedTuple):
    memory: Memory
    bytes: int
    operations: list[Operation]
    results: Any


class Plan:
    def __init__(self, gpu: Gpu, call: Call) -> None:
        self.graph: Graph | None = None
        # Those of the rehearsal, which may differ from the graph's: transformers asks which it is.
        self.operations: list[Operation] = []
        self.is_repeatable = False
        self._gpu, self._function = gpu, call.function
        self._parts, self._settings = parts_of(call.function), settings()
        others = [it for it in zip(call.leaves, call.names()) if not is_input(it[0], gpu.device)]
        self.state = State([(call.function, "step"), *others], gpu.device)
        self._addresses = {tensor.untyped_storage().data_ptr() for tensor in self.state.tensors}
        self.arguments = Arguments(call, gpu.device, self._addresses)
        devices = {tensor.device for tensor in self.state.tensors + tensors_in(call.leaves)}
        self._sees_gpu = gpu.device in devices
        # A guess, until the rehearsal tells.
        self.is_on_cpu = devices == {torch.device("cpu")} and not self._sees_gpu

    def other_step(self, call: Call, changes: list[Change]) -> Hazard | None:
        """Finds why a graph of this plan would not do what `call` does, after these changes."""
        if changes:
            return _of_change(changes[0])
        if settings() != self._settings:
            problem = "autocast, grad mode or another of PyTorch's settings changed"
            return Hazard("host_value", problem, here(), "give each setting its own bucket")
        if call.function is not self._function:
            parts = parts_of(call.function)
            for name, part in self._parts.items():
                if not is_same(part, now := parts.get(name, MISSING)):
                    return _of_change(Change(name, part, now))
        return self.arguments.misfit(call)

    def rehearse(self, call: Call) -> tuple[Any, Hazard | None]:
        """Runs the step eagerly. Returns its results, and why no graph could repeat it."""
        trace, inputs = self._trace(is_capture=False), self.arguments.originals(call)
        with HeldInterrupts() as held, self._gpu.rehearsing(), trace.active(inputs):
            results = held.allow(call.run)
        trace.finish(results)
        self.operations = trace.operations
        self.is_on_cpu = not (self._sees_gpu or trace.uses_gpu)
        hazard = self._judge(trace, call, results)
        self.is_repeatable = hazard is None
        return copied(results), hazard

    def capture(self, call: Call) -> Graph | Hazard:
        """Calls the step while the engine captures. Without a graph, it has had no effect."""
        trace = self._trace(is_capture=True)
        try:
            outcome = self._capture(self.arguments.on_copies(call), trace)
        except BaseException as error:
            self.state.restore()
            if not (isinstance(error, Refusal) or may_be_the_captures(error)):
                raise
            outcome = trace.hazard or failed_capture(error)
        if isinstance(outcome, Hazard):
            self.state.restore()
            if kept := trace.kept_tensor(None):
                raise Error(
                    f"{kept.place}: {kept.problem}, but a capture computes nothing; drop that "
                    "tensor, and run the step eagerly once before you capture it"
                )
        return outcome

    def _capture(self, call: Call, trace: Trace) -> Graph | Hazard:
        copies = self.arguments.copies
        with HeldInterrupts() as held, self._gpu.capturing() as pool, trace.active(copies):
            results = held.allow(call.run)
        if hazard := self._judge(trace, call, results):
            return hazard
        storages = trace.finish(results)
        if self.graph is None:
            for tensor in trace.host_tensors:
                self.state.add_tensor(tensor, "a tensor on the CPU")
            for storage in storages:
                if storage.data_ptr() not in self._addresses:
                    self.state.add_measure("a storage", storage.data_ptr, of_tensor=True)
        # The trace does not see the tensors of compiled code, Triton kernels or C++ extensions.
        unseen = self.state.tensors + tensors_in([call.leaves, results])
        storages += [tensor.untyped_storage() for tensor in unseen if is_dense(tensor)]
        size = pool.bytes() + sum(copy.untyped_storage().nbytes() for copy in copies)
        size += call.function.bytes if isinstance(call.function, ModelStep) else 0
        return Graph(Memory(pool, storages), size, trace.operations, results)

    def _trace(self, is_capture: bool) -> Trace:
        step = self._function
        before_write = step.before_write if isinstance(step, ModelStep) else None
        return Trace(self._gpu.device, is_capture, before_write)

    def _judge(self, trace: Trace, call: Call, results: Any) -> Hazard | None:
        """Finds what a run of the step has done that a replay would not."""
        if trace.hazard:
            return trace.hazard
        kept = trace.kept_tensor(results)
        if any(it.grad_fn for it in tensors_in(results) + (self.state.tensors if kept else [])):
            return Hazard("autograd", "the step's tensors need gradients", here())
        place = kept.place if kept else here()
        if changes := self.state.changes():
            change = next((it for it in changes if it.reason == "growing_cache"), changes[0])
            problem = f"inside the step, {change}"
            if change.reason != "host_value":
                return Hazard(change.reason, problem, place)
            if change.is_of_scalars:
                cure = "keep it in a tensor on the GPU, or change it outside the step"
                return Hazard("host_value", problem, place, cure)
            return Hazard("side_effect", problem, place)
        if call.has_changed():
            return Hazard("side_effect", "the step changes a list or dict that it was given", place)
        return kept


def _of_change(change: Change) -> Hazard:
    return Hazard(change.reason, str(change), here())
