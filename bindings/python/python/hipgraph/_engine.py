"""The public `Engine`, and its table of buckets."""

import itertools
import operator
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch

from . import _gpu, _native
from ._bucket import NOT_RUN, Bucket
from ._call import Call
from ._hazard import Hazard, Log, here
from ._values import copied

P = ParamSpec("P")
T = TypeVar("T")

# A trace changes settings that the whole process shares, so all engines' calls take turns.
_TURN = threading.RLock()
# Engines that were dropped at a moment when they could not wait for their streams.
_UNCLOSED: list["Engine"] = []
# How many buckets without a graph keep their history, as in the Rust engine.
_REMEMBERED = 1024
_ALL = object()


@dataclass(frozen=True)
class Stats:
    """An engine's totals."""

    captures: int = 0
    """Graphs built."""
    replays: int = 0
    """Steps that ran as a graph."""
    checks: int = 0
    """Times that a step was captured again, to compare it with its graph."""
    evictions: int = 0
    """Graphs that a limit pushed out."""
    entries: int = 0
    """The buckets that have a graph now."""
    bytes: int = 0
    """The memory of those graphs, which is what `max_bytes` limits."""
    eager: Counter[str] = field(default_factory=Counter)
    """Steps that ran eagerly, by reason."""


def is_nested() -> bool:
    """Whether something is already tracing or capturing this thread's work."""
    return torch._C._len_torch_dispatch_stack() > 0 or _gpu.is_capturing()


class Engine:
    """Replays steps as graphs, which it keeps by bucket. Threads may share it.

    Args:
        device: The GPU of the steps' tensors. The default is the current one.
        max_entries: The most buckets that keep a graph. The least recently used goes first.
        max_bytes: The most memory that graphs may take for temporaries, results and copies of
            arguments. There is no limit by default.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        *,
        max_entries: int = 64,
        max_bytes: int | None = None,
    ) -> None:
        self._gpu: _gpu.Gpu | None = None
        if not 1 <= operator.index(max_entries) <= sys.maxsize:
            raise ValueError(f"max_entries is {max_entries}; make it at least 1")
        if max_bytes is not None and not 0 <= operator.index(max_bytes) <= sys.maxsize:
            raise ValueError(f"max_bytes is {max_bytes}; make it at least 0, or None for no limit")
        self._max_entries, self._max_bytes, self._log = max_entries, max_bytes, Log()
        self._numbers = itertools.count()
        self._buckets: OrderedDict[Hashable, Bucket] = OrderedDict()
        self._with_graphs: set[Bucket] = set()
        # The latest buckets without a graph. Only these still hold their calls and tensors.
        self._without_graphs: OrderedDict[Bucket, None] = OrderedDict()
        self._no_gpu_reason = "cpu"
        try:
            device = None if device is None else torch.device(device)
            self._gpu = _gpu.open_gpu(device, max_entries, max_bytes)
        except _native.Error as error:
            self._no_gpu_reason = "unavailable"
            self._log.warn(Hazard("unavailable", "there can be no graphs", here(), str(error)))

    def step(
        self, bucket: Hashable, step: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Returns what `step(*args, **kwargs)` would, in tensors that no later step overwrites.

        A bucket's first step is eager, its second is captured, and later ones are replayed. Tensor
        arguments are copied in, and copied back in case the step writes them. A step that no graph
        could repeat runs eagerly, with one `EagerWarning`.

        Raises:
            Mismatch: A later check has found a value that changes out of the engine's sight.
        """
        results: T = self._run(bucket, Call(step, args, kwargs), is_replay=False)
        return results

    def capture(
        self, bucket: Hashable, step: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Makes the graph of `bucket` ahead of time, and runs nothing.

        Run a step that sets things up, or is compiled, once before.
        """
        call = Call(step, args, kwargs)
        with self._turn("capture"):
            entry = self._find(bucket)
            entry.call = call
            try:
                if self._gpu:
                    entry.capture(self._gpu, call)
            finally:
                self._settle(entry)

    def replay(self, bucket: Hashable, /, *args: Any, **kwargs: Any) -> Any:
        """Does `step` with the bucket's last function, and by default with its last arguments.

        Tensors that you have dropped since are still there for the graph.

        Raises:
            NotCaptured: The bucket has had no step, or was evicted or invalidated.
        """
        last = self._last_call(bucket)
        arguments = (args, kwargs) if args or kwargs else (last.args, last.kwargs)
        return self._run(bucket, Call(last.function, *arguments), is_replay=True)

    def check(
        self, bucket: Hashable, step: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Captures the step again, runs nothing, and compares it with the bucket's graph.

        A bucket that runs eagerly always passes.

        Raises:
            Mismatch: They differ. The message says where.
            NotCaptured: As for `replay`.
        """
        call = Call(step, args, kwargs)
        with self._turn("check"):
            self._last_call(bucket)
            entry = self._buckets[bucket]
            try:
                if self._gpu and entry.plan and entry.has_graph:
                    entry.check(self._gpu, entry.plan, call)
            finally:
                self._settle(entry)

    def invalidate(self, bucket: Hashable = _ALL) -> bool:
        """Forgets a bucket, or all of them, and frees their memory. Says if there was a graph."""
        with self._turn("invalidate"):
            keys = [*self._buckets] if bucket is _ALL else [bucket] * (bucket in self._buckets)
            had_graph = sum(map(self._forget, keys)) > 0
            if self._gpu and had_graph:
                self._gpu.tidy()
            return had_graph

    def to_dot(self, bucket: Hashable) -> str:
        """A picture of the bucket's graph, for Graphviz.

        Raises:
            NotCaptured: It has no graph.
        """
        with self._turn("to_dot"):
            if not (self._gpu and self._has_graph(bucket)):
                raise _native.NotCaptured(f"bucket {bucket!r} has no graph")
            return self._gpu.native.to_dot(self._buckets[bucket].number)

    def stats(self) -> Stats:
        """What the engine has done so far."""
        with self._turn("stats"):
            totals, engines = self._gpu.native.stats() if self._gpu else ({}, {})
            return Stats(**totals, eager=self._log.eager + Counter(engines))

    def __del__(self) -> None:
        if self._gpu is None or sys.is_finalizing():
            return
        is_in_a_call = _TURN._is_owned()  # type: ignore[attr-defined]
        if is_in_a_call or is_nested() or not _TURN.acquire(blocking=False):
            _UNCLOSED.append(self)
            return
        try:
            self._close()
        finally:
            _TURN.release()

    def _close(self) -> None:
        self.invalidate()
        if self._gpu:
            self._gpu.close()
        self._gpu = None

    @contextmanager
    def _turn(self, action: str) -> Iterator[None]:
        if is_nested():
            raise _native.Error(f"cannot call `{action}` inside a step; do it before or after")
        with _TURN:
            yield

    def _run(self, key: Hashable, call: Call, is_replay: bool) -> Any:
        if is_nested():
            self._log.eager["nested"] += 1
            return copied(call.run())
        with _TURN:
            bucket = self._find(key)
            bucket.call = call
            try:
                if self._gpu:
                    results = bucket.step(self._gpu, call, is_replay)
                else:
                    results = NOT_RUN
                    self._log.eager[self._no_gpu_reason] += 1
            finally:
                self._settle(bucket)
        return copied(call.run()) if results is NOT_RUN else results

    def _has_graph(self, key: Hashable) -> bool:
        return key in self._buckets and self._buckets[key].has_graph

    def _eager_reason(self, key: Hashable) -> str:
        return self._buckets[key].eager_reason

    def _last_call(self, key: Hashable) -> Call:
        bucket = self._buckets.get(key)
        if bucket is None or bucket.call is None:
            raise _native.NotCaptured(
                f"bucket {key!r} was never captured, or was evicted; call `step` for it"
            )
        return bucket.call

    def _find(self, key: Hashable) -> Bucket:
        if key not in self._buckets:
            if len(self._buckets) - len(self._with_graphs) >= _REMEMBERED:
                self._forget(next(old for old, it in self._buckets.items() if not it.has_graph))
            self._buckets[key] = Bucket(next(self._numbers), self._gpu, self._log)
        self._buckets.move_to_end(key)
        return self._buckets[key]

    def _forget(self, key: Hashable) -> bool:
        bucket = self._buckets.pop(key)
        had_graph = bucket.has_graph
        bucket.drop_graph()
        self._with_graphs.discard(bucket)
        self._without_graphs.pop(bucket, None)
        return had_graph

    def _settle(self, bucket: Bucket) -> None:
        """After a call, lets go of all that the evicted buckets were holding."""
        if bucket.has_graph:
            self._with_graphs.add(bucket)
            self._without_graphs.pop(bucket, None)
        else:
            self._with_graphs.discard(bucket)
            self._without_graphs[bucket] = None
            self._without_graphs.move_to_end(bucket)
            if len(self._without_graphs) > self._max_entries:
                self._without_graphs.popitem(last=False)[0].let_go()
        if bucket.is_untidy and self._gpu:
            bucket.is_untidy, native = False, self._gpu.native
            for evicted in [it for it in self._with_graphs if not native.contains(it.number)]:
                evicted.let_go()
                self._with_graphs.remove(evicted)
            while _UNCLOSED:
                _UNCLOSED.pop()._close()
            self._gpu.tidy()
