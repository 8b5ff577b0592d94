"""Streams and memory, through `torch.cuda`, which on ROCm stands for HIP."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from . import _native
from ._interrupts import HeldInterrupts


class Pool:
    """Memory of PyTorch's allocator that one capture has to itself, for as long as this lives.

    A `torch.cuda.MemPool` would abort the process if it were dropped while another is in use.
    """

    any_released = False

    def __init__(self, index: int) -> None:
        self._index, self._id = index, torch.cuda.graph_pool_handle()
        with self._routing():  # The allocator makes the pool, and counts one user.
            weakref.finalize(self, Pool._release, index, self._id).atexit = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            with self._routing():
                yield
        finally:
            torch._C._cuda_releasePool(self._index, self._id)

    @contextmanager
    def _routing(self) -> Iterator[None]:
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, self._id)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(self._index, self._id)

    def bytes(self) -> int:
        # Given a pool's id, PyTorch 2.11's snapshot drops a reference to it that is not its own.
        segments = torch.cuda.memory_snapshot()
        return sum(it["total_size"] for it in segments if it["segment_pool_id"] == self._id)

    @staticmethod
    def _release(index: int, pool: tuple[int, int]) -> None:
        torch._C._cuda_releasePool(index, pool)
        Pool.any_released = True


class _Lane:
    """A stream of the engine's, and the pool of the workspaces that BLAS keeps for it.

    PyTorch keeps those for good, and tensors remember their stream, so a lane is reused and never
    destroyed.
    """

    def __init__(self, index: int) -> None:
        self.native = _native.Stream("hip" if torch.version.hip else "cuda", index)
        self.stream = torch.cuda.ExternalStream(self.native.handle, index)
        self._workspaces = Pool(index)
        self.set_up_blas()

    def set_up_blas(self) -> None:
        """Makes this thread's handles and workspaces, which a capture could not.

        A graph names the workspaces unseen, and `torch.compile` may drop them. In a pool of their
        own, no tensor can take their place.
        """
        with HeldInterrupts(), torch.cuda.stream(self.stream), self._workspaces.in_use():
            torch.cuda.current_blas_handle()
            matrix = torch.zeros(16, 16, dtype=torch.float16, device=self.stream.device)
            torch.nn.functional.linear(matrix, matrix, matrix[0])

    def before_capture(self) -> None:
        # A new pool cannot use cached memory. This also ends the allocator's polling of events,
        # which from PyTorch 2.13 goes on in a capture that is not its own.
        torch.cuda.empty_cache()
        self.set_up_blas()


_IDLE_LANES: defaultdict[int, list[_Lane]] = defaultdict(list)
_STUCK_LANES: list[_Lane] = []


class Gpu:
    """One engine's stream, which is ordered with that of whoever calls it."""

    def __init__(self, device: torch.device, max_entries: int, max_bytes: int | None) -> None:
        if torch.cuda.get_allocator_backend() != "native":
            raise _native.Error("PyTorch's allocator is not its default one, `backend:native`")
        self.device, self._limits = device, (max_entries, max_bytes)
        self._caller = torch.cuda.current_stream(device)
        self._before, self._after = torch.cuda.Event(), torch.cuda.Event()
        self._take_lane()

    def _take_lane(self) -> None:
        idle = _IDLE_LANES[self.device.index]
        self._lane = idle.pop() if idle else _Lane(self.device.index)
        self.native = _native.Engine(self._lane.native, self._lane.before_capture, *self._limits)

    def close(self) -> None:
        _IDLE_LANES[self.device.index].append(self._lane)

    def replace_stream(self) -> None:
        """Starts afresh, with no graphs, after a failed capture has ruined the stream."""
        _STUCK_LANES.append(self._lane)
        self._take_lane()

    def meet_caller(self) -> None:
        """Call first in a step. A graph's inputs and outputs pass from one caller to the next."""
        if torch._C._cuda_getCurrentRawStream(self.device.index) != self._caller.cuda_stream:
            caller = torch.cuda.current_stream(self.device)
            caller.wait_stream(self._caller)
            self._caller = caller

    def _fork(self) -> None:
        self._before.record(self._caller)
        self._before.wait(self._lane.stream)

    def _join(self) -> None:
        self._after.record(self._lane.stream)
        self._after.wait(self._caller)

    def launch(self, queue_graph: Callable[[], object]) -> object:
        """Has what `queue_graph` queues on the engine's stream run in the caller's order."""
        self._fork()
        try:
            memory = queue_graph()
            self._join()
        except _native.StreamStuck:
            raise
        except BaseException:  # Ctrl-C may have come just after the launch.
            self._join()
            raise
        return memory

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Runs work on the engine's stream, so that libraries set themselves up for it."""
        self._lane.set_up_blas()
        self._fork()
        try:
            with torch.cuda.stream(self._lane.stream):
                yield
        finally:
            self._join()

    @contextmanager
    def capturing(self) -> Iterator[Pool]:
        """Sends work to the stream that the engine is capturing, and its memory to a new pool."""
        pool = Pool(self.device.index)
        with torch.cuda.stream(self._lane.stream), pool.in_use():
            yield pool

    def tidy(self) -> None:
        """Gives the driver back the memory of the graphs that are gone."""
        self._lane.native.synchronize()
        if Pool.any_released:
            Pool.any_released = False
            torch.cuda.empty_cache()


def open_gpu(device: torch.device | None, max_entries: int, max_bytes: int | None) -> Gpu | None:
    """`None` for the CPU. With no `device`, it is the current GPU if there is one."""
    if not (device.type == "cuda" if device else torch.cuda.is_available()):
        return None
    index = torch.cuda.current_device() if device is None or device.index is None else device.index
    return Gpu(torch.device("cuda", index), max_entries, max_bytes)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
