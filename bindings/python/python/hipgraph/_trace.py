"""Runs a step once, and notes its operations, the storages that they use, and the first hazard."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from . import _gpu
from ._hazard import Hazard, Place, here, users_frame
from ._interrupts import no_collection
from ._operators import UPLOADERS, Operator, describe, is_masked_fill, uploaded
from ._values import SCALARS, SMALL_TENSOR, dispatches, is_dense, outline, tensors_in

# Code that asks one of these reads from the GPU only while it is not being captured.
_CAPTURE_TESTS = {"is_tracing", "is_current_stream_capturing"}


class Operation(NamedTuple):
    name: str
    operands: list[str]
    place: Place


class Refusal(BaseException):
    """Ends a capture before it does what no capture allows. `except Exception` lets it pass."""


@dataclass(slots=True)
class _Storage:
    """The trace holds no storage strongly, or the step's temporaries could not be reused."""

    reference: weakref.ref[torch.UntypedStorage]
    label: str
    # The number of the operation that first met it.
    operation: int
    is_made: bool = False
    is_argument: bool = False


class Trace(TorchDispatchMode):
    """Operands are texts, equal in two runs if the operations do the same."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise `torch.compile` would run its function uncompiled.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That wraps each call. The end of this file does the same at no cost.

    def __init__(
        self,
        device: torch.device,
        is_capture: bool,
        before_write: Callable[[torch.Tensor], None] | None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []
        self.hazard: Hazard | None = None
        self.uses_gpu = False
        # The small host tensors, older than the step, whose values it took.
        self.host_tensors: list[torch.Tensor] = []
        self._device, self._is_capture, self._before_write = device, is_capture, before_write
        self._only_ours = {device}
        self._thread, self._start = threading.get_ident(), here()
        self._by_id: dict[int, _Storage] = {}
        self._storages: list[_Storage] = []

    @contextmanager
    def active(self, arguments: list[torch.Tensor]) -> Iterator[None]:
        """`arguments` are those that a replay copies in, so that their addresses do not matter."""
        for number, tensor in enumerate(arguments):
            storage = self._storage(tensor)
            storage.label, storage.is_argument = f"argument {number}", True
        lifts = torch._C._only_lift_cpu_tensors()
        caches_casts = torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled()
        modes = torch._C._len_torch_dispatch_stack()
        torch._C._set_only_lift_cpu_tensors(True)  # Makes the upload in `torch.tensor` visible.
        if caches_casts:  # A graph must cast the weights as they are at each replay.
            torch.set_autocast_cache_enabled(False)
        try:
            with no_collection(), self:  # A finaliser could make a call that breaks a capture.
                yield
        finally:
            while torch._C._len_torch_dispatch_stack() > modes:  # After Ctrl-C in `_decompose`.
                _pop_mode()
            if caches_casts:
                torch.set_autocast_cache_enabled(True)
            torch._C._set_only_lift_cpu_tensors(lifts)

    def __torch_dispatch__(
        self,
        func: Any,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if types and any(map(dispatches, types)):
            return NotImplemented  # A subclass turns it into operations on plain tensors.
        operator, kwargs = describe(func), kwargs or {}
        if operator.is_reshape:
            return func(*args, **kwargs)
        if operator.is_composite:
            return self._decompose(func, args, kwargs)
        if operator.name == "lift_fresh":
            self._storage(args[0]).is_made = True
        tensors: list[torch.Tensor] = []
        operands = [self._text(value, tensors) for value in args]
        for name, value in kwargs.items():
            operands.append(f"{name}={self._text(value, tensors)}")
        devices = {tensor.device for tensor in tensors}
        if kwargs.get("device") is not None:
            devices.add(self._resolve(kwargs["device"]))
        self._look_for_hazards(operator, args, kwargs, devices)
        if devices != self._only_ours:
            args = self._take_from_host(operator, args, kwargs, tensors, devices)
        if operator.written and self._before_write:
            for tensor in operator.written_tensors(args, kwargs):
                self._before_write(tensor)
        result = func(*args, **kwargs)
        for tensor in result if isinstance(result, (tuple, list)) else (result,):
            if is_dense(tensor):
                self._storage(tensor, is_made=True)
        self.operations.append(Operation(operator.name, operands, here()))
        return result

    def _decompose(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _push_mode(self)
        try:
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            _pop_mode()

    def _resolve(self, device: torch.device) -> torch.device:
        is_ours = device.type == self._device.type and device.index is None
        return self._device if is_ours else device

    def _storage(self, of: torch.Tensor | torch.UntypedStorage, is_made: bool = False) -> _Storage:
        storage = of if isinstance(of, torch.UntypedStorage) else of.untyped_storage()
        known = self._by_id.get(id(storage))
        if known is None or known.reference() is not storage:
            label = f"tensor {len(self._storages)}"
            known = _Storage(weakref.ref(storage), label, len(self.operations), is_made)
            self._by_id[id(storage)] = known
            self._storages.append(known)
        return known

    def _text(self, value: Any, tensors: list[torch.Tensor]) -> str:
        """Also adds the tensors in `value` to `tensors`."""
        if type(value) in SCALARS:
            return repr(value)
        if is_dense(value):
            tensors.append(value)
            storage = self._storage(value)
            if value.is_cpu and self._device.type != "cpu" and value.numel() <= SMALL_TENSOR:
                return f"{value.tolist()} of {value.dtype}"
            offset = 0 if storage.is_argument else value.storage_offset()
            return storage.label + _layout_text(value.dtype, value.shape, value.stride(), offset)
        if isinstance(value, (list, tuple)):
            return f"[{', '.join([self._text(item, tensors) for item in value])}]"
        if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
            return self._storage(value.untyped()).label  # type: ignore[no-untyped-call]
        if isinstance(value, torch.Tensor) and not dispatches(type(value)):
            self._found("unsupported", "it uses a sparse or nested tensor")
        is_opaque = callable(value) or isinstance(value, (torch.Tensor, torch.ScriptObject))
        return type(value).__name__ if is_opaque else repr(value)

    def _look_for_hazards(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        devices: set[torch.device],
    ) -> None:
        name = operator.name
        if operator.may_draw and operator.draws(args, kwargs):
            self._found("random", f"`{name}` draws random numbers")
        if operator.is_collective:
            self._found("unsupported", f"`{name}` waits for other processes")
        if self._device not in devices:
            return
        self.uses_gpu = True
        if operator.may_read and operator.reads(args, kwargs):
            if self._is_capture or not _CAPTURE_TESTS & {*users_frame().f_code.co_names}:
                name = "item" if name == "_local_scalar_dense" else name
                self._found("read", f"`{name}` reads from the GPU")
        elif threading.get_ident() != self._thread:
            self._found("unsupported", "it runs a backward pass")
        elif self._is_capture and not _gpu.is_capturing():
            self._found("unsupported", f"`{name}` runs on a stream that does not wait for the step")

    def _take_from_host(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        devices: set[torch.device],
    ) -> tuple[Any, ...]:
        """Handles an operation that is not wholly on the GPU, and returns the arguments for it."""
        name = operator.name
        for device in devices - {self._device}:
            if device.type not in ("cpu", "meta"):
                self.uses_gpu = True
                self._found("other_device", f"`{name}` uses {device}, and not {self._device}")
        written = operator.written_tensors(args, kwargs)
        if any(it.is_cpu and not self._storage(it).is_made for it in written):
            self._found("side_effect", f"`{name}` writes a tensor on the CPU")
        for tensor in tensors:
            is_older = tensor.is_cpu and not self._storage(tensor).is_made
            if tensor.is_cpu and tensor.numel() > SMALL_TENSOR:
                if is_older or self._device in devices:
                    self._found("upload", f"`{name}` takes a tensor from the CPU")
            elif is_older:
                self.host_tensors.append(tensor)
        if self.hazard or name not in UPLOADERS or self._device not in devices:
            return args
        if operator.reads(args, kwargs) or ("put" in name and is_masked_fill(args)):
            return args
        return tuple(uploaded(value, self._device) for value in args)

    def _found(self, reason: str, problem: str) -> None:
        place = here() if threading.get_ident() == self._thread else self._start
        self.hazard = self.hazard or Hazard(reason, problem, place)
        if self._is_capture:
            raise Refusal

    def _alive(self, results: Any) -> Iterator[tuple[_Storage, torch.UntypedStorage]]:
        """The storages that have outlived the step, but for its arguments and results."""
        returned = {id(it.untyped_storage()) for it in tensors_in(results) if is_dense(it)}
        for known in self._storages:
            storage = known.reference()
            if storage is not None and not known.is_argument and id(storage) not in returned:
                yield known, storage

    def finish(self, results: Any) -> list[torch.UntypedStorage]:
        """Adds what the step returned, and the older memory's addresses. Returns that memory."""
        returned = [self._text(tensor, []) for tensor in tensors_in(results)]
        self.operations.append(Operation("return", [*returned, outline(results)], here()))
        for known, storage in self._alive(results):
            if not known.is_made and storage.device == self._device:
                operands = self.operations[known.operation].operands
                operands.append(f"the tensor at {storage.data_ptr():#x}")
        storages = (known.reference() for known in self._storages)
        return [storage for storage in storages if storage is not None]

    def kept_tensor(self, results: Any) -> Hazard | None:
        """Finds a tensor that the step made, and stored in place of returning it."""

        def first() -> _Storage | None:
            made = (pair for pair in self._alive(results) if pair[0].is_made)
            return next((known for known, it in made if it.device == self._device), None)

        if first():
            gc.collect(1)  # It may be only in a cycle of garbage.
        if (known := first()) is None or known.operation == len(self.operations):
            return None
        name, _, place = self.operations[known.operation]
        return Hazard("side_effect", f"the step stores the result of `{name}`", place)


@lru_cache(maxsize=4096)
def _layout_text(dtype: torch.dtype, shape: torch.Size, strides: object, offset: int) -> str:
    return f" ({dtype}, shape {[*shape]}, strides {strides}, offset {offset})"


def first_difference(old: list[Operation], new: list[Operation]) -> tuple[str, Place] | None:
    """What the second run of a step did otherwise than the first, and where."""
    for was, now in zip(old, new):
        if was.name != now.name:
            return f"the step did `{was.name}`, then `{now.name}`", now.place
        for before, after in zip(was.operands, now.operands):
            if before != after:
                return f"`{now.name}` took {before}, then {after}", now.place
    return None


# Under `torch.compile`, neither the trace's own code nor what it calls is to be compiled.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(
    Trace.__torch_dispatch__.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
)
