"""When one bucket's step is rehearsed, is left to the engine, or runs eagerly for a while."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import _native
from ._call import Call
from ._gpu import Gpu
from ._hazard import Hazard, Log, failed_capture, here
from ._plan import Graph, ModelStep, Plan
from ._trace import Operation, first_difference
from ._values import copied

# Stands for the results of a step that is still to be run, eagerly.
NOT_RUN = object()
# A bucket is eager for 4 steps after its second setback, 16 after its third, and at most this many.
_LONGEST_WAIT = 4096
# This many replays in a row make up for all setbacks.
_GOOD_STREAK = 32
# Only one in this many of a `ModelStep`'s replays counts towards the engine's next check.
_MODEL_CHECK_SPACING = 16
_OF_STATE = ("host_value", "side_effect", "growing_cache", "replaced_tensor")


class _Recorder:
    """What the engine calls whenever it captures, for a new graph or for a check."""

    def __init__(self, plan: Plan, call: Call) -> None:
        self._plan, self._call = plan, call
        self.graphs: list[Graph] = []
        self.hazard: Hazard | None = None
        self.error: BaseException | None = None

    def __call__(self) -> tuple[object, int, list[tuple[str, list[str]]]]:
        # Until the bucket knows what came of this, an interruption must lead to a fresh start.
        self._plan.is_repeatable = False
        try:
            graph = self._plan.capture(self._call)
        except BaseException as error:
            self.error = error
            raise
        if isinstance(graph, Hazard):
            self.hazard = graph
            raise _native.Error(graph.problem)
        self.graphs.append(graph)
        return graph.memory, graph.bytes, [(it.name, it.operands) for it in graph.operations]

    def difference(self, engines_words: str) -> Hazard:
        """What the engine has found between the bucket's graph and the newest capture."""
        old = self._plan.graph
        found = old and first_difference(old.operations, self.graphs[-1].operations)
        problem, place = found or (engines_words, here())
        return Hazard("host_value", problem, place)


class Bucket:
    def __init__(self, number: int, gpu: Gpu | None, log: Log) -> None:
        self.number, self._gpu, self._log = number, gpu, log
        # The latest call, for `replay`.
        self.call: Call | None = None
        self.plan: Plan | None = None
        # Whether the last step may have added or dropped a graph.
        self.is_untidy = False
        self._setbacks = self._streak = self._model_steps = 0
        self._wait: float = 0
        self._reason, self._has_warned = "", False
        self._was_rehearsed = False

    @property
    def has_graph(self) -> bool:
        return self.plan is not None and self.plan.graph is not None

    @property
    def eager_reason(self) -> str:
        """Empty unless the next step is to be eager, after a setback."""
        return self._reason if self._wait else ""

    def step(self, gpu: Gpu, call: Call, is_replay: bool) -> Any:
        """Returns the step's results, or `NOT_RUN`."""
        if self._wait:
            self._wait -= 1
            self._log.eager[self._reason] += 1
            return NOT_RUN
        gpu.meet_caller()
        if self.plan is None and self._was_rehearsed and gpu.native.has_room(self.number):
            self.plan = Plan(gpu, call)
            self.plan.is_repeatable, self._was_rehearsed = True, False
        if self.plan is None or not self.plan.is_repeatable:
            return self._rehearse(gpu, call, None)
        plan, changes = self.plan, self.plan.state.changes()
        is_pinned = is_replay and plan.graph and all(change.is_drop for change in changes)
        if change := plan.other_step(call, [] if is_pinned else changes):
            return self._rehearse(gpu, call, change)
        # The function can no longer be called for a check once the user has dropped what it uses.
        return self._launch(gpu, plan, call, may_check=not changes)

    def capture(self, gpu: Gpu, call: Call) -> None:
        self.drop_graph()
        self._wait = self._setbacks = 0
        plan = Plan(gpu, call)
        if plan.is_on_cpu:
            return
        recorder = self._prepare(gpu, plan, call)
        memory = self._attempt(gpu, recorder, lambda: gpu.native.capture(self.number, recorder))
        if isinstance(memory, Hazard):
            is_unexplained = memory.reason == "capture_failed"
            cure = "run it once before, and keep waits out of it" if is_unexplained else memory.cure
            self._set_back(memory._replace(cure=cure), at_once=True)
        else:
            plan.graph, plan.is_repeatable = recorder.graphs[-1], True
            plan.operations, self.plan = plan.graph.operations, plan

    def check(self, gpu: Gpu, plan: Plan, call: Call) -> None:
        if hazard := plan.other_step(call, plan.state.changes()):
            raise _mismatch(hazard)
        recorder = self._prepare(gpu, plan, call)
        try:
            outcome = self._attempt(gpu, recorder, lambda: gpu.native.check(self.number, recorder))
        except _native.Mismatch as error:
            outcome = recorder.difference(str(error))
        if isinstance(outcome, Hazard):
            raise _mismatch(outcome)
        plan.is_repeatable = True

    def drop_graph(self) -> None:
        self.is_untidy |= self.has_graph
        self.plan, self._was_rehearsed, self._model_steps = None, False, 0
        if self._gpu:
            self._gpu.native.invalidate(self.number)

    def let_go(self) -> None:
        """Drops all that is the user's. Call it only when the engine has no graph of the bucket."""
        # Or a long cycle of buckets would be rehearsed for ever.
        self._was_rehearsed = bool(self.plan and self.plan.is_repeatable and not self.plan.graph)
        self.plan = self.call = None

    def _rehearse(self, gpu: Gpu, call: Call, change: Hazard | None) -> Any:
        had_graph, before = self.has_graph, self.plan.operations if self.plan else []
        self.drop_graph()
        if not gpu.native.has_room(self.number):
            gpu.native.warm_up(self.number)
            return NOT_RUN
        plan = Plan(gpu, call)
        results, hazard = plan.rehearse(call)
        if plan.is_on_cpu:
            self._log.eager["cpu"] += 1
            self._back_off("cpu")
            return results
        gpu.native.warm_up(self.number)
        self.plan = plan
        if hazard and hazard.reason in _OF_STATE:
            self._set_back(_located(hazard, before, plan.operations) or hazard)
        elif hazard:
            self._set_back(hazard)
        elif change:
            felt = _located(change, before, plan.operations)
            self._set_back(felt or change)
            # A new tensor may have gone to a kernel that the trace does not see.
            if had_graph and (felt or change.reason != "host_value"):
                self._warn(felt or change)
        return results

    def _launch(self, gpu: Gpu, plan: Plan, call: Call, may_check: bool) -> Any:
        plan.arguments.copy_in(call)
        recorder = _Recorder(plan, call)
        if plan.graph and isinstance(call.function, ModelStep):
            self._model_steps += 1
            may_check = self._model_steps % _MODEL_CHECK_SPACING == 1
        ask = partial(gpu.native.replay, self.number)
        if may_check:
            ask = partial(gpu.native.step, self.number, recorder)
        try:
            memory = self._attempt(gpu, recorder, partial(gpu.launch, ask))
        except _native.Mismatch as error:
            self._back_off("host_value", math.inf)
            late = "; replays since the last check may have been stale, and this step has not run"
            raise _mismatch(recorder.difference(str(error)), late) from None
        if isinstance(memory, Hazard):
            self._log.eager[memory.reason] += 1
            self._set_back(memory, at_once=True)
            return NOT_RUN
        graph = plan.graph
        if graph is None or graph.memory is not memory:
            graph = next((it for it in recorder.graphs if it.memory is memory), None)
        if graph:
            plan.arguments.copy_back(call)
        results = copied(graph.results) if graph else NOT_RUN
        if recorder.graphs or not graph:
            self._take_verdict(gpu, plan, recorder, graph)
        self._streak += 1
        if self._streak == _GOOD_STREAK:
            self._setbacks, self._has_warned = 0, False
        return results

    def _take_verdict(self, gpu: Gpu, plan: Plan, recorder: _Recorder, graph: Graph | None) -> None:
        """Finds out what the engine has made of a capture."""
        if gpu.native.contains(self.number):
            plan.graph, plan.is_repeatable = graph, True
            return
        reason, details = gpu.native.refusal(self.number) or ("overflow", "")
        if reason == "host_value":
            # The value is hidden from the package, so nothing could show that it has settled.
            hazard = recorder.difference(details)
            self._back_off(hazard.reason, math.inf)
            self._warn(hazard)
        elif reason != "overflow":
            self._set_back(Hazard(reason, details, here()), at_once=True)

    def _prepare(self, gpu: Gpu, plan: Plan, call: Call) -> _Recorder:
        gpu.meet_caller()
        plan.arguments.copy_in(call)
        return _Recorder(plan, call)

    def _attempt(self, gpu: Gpu, recorder: _Recorder, ask: Callable[[], object]) -> object:
        """Returns the engine's answer, or the hazard that has kept the step from being captured."""
        try:
            return ask()
        except _native.Mismatch:
            raise
        except torch.OutOfMemoryError as error:
            return failed_capture(error)
        except _native.Error as error:
            self.is_untidy = True
            if isinstance(error, _native.StreamStuck):
                gpu.replace_stream()
            own = recorder.error
            # An error in a capture that the driver has given up is no fault of the step's.
            if own and (isinstance(own, _native.Error) or not isinstance(own, Exception)):
                raise own from None
            return recorder.hazard or failed_capture(own or error)
        finally:
            self.is_untidy |= bool(recorder.graphs or recorder.error)
            recorder.error = None

    def _set_back(self, hazard: Hazard, at_once: bool = False) -> None:
        """A bucket's first setback is free, since a step's first run may set things up."""
        if at_once or self._setbacks:
            self._back_off(hazard.reason)
            self._warn(hazard)
        else:
            self._setbacks, self._streak = 1, 0

    def _back_off(self, reason: str, steps: float = 0) -> None:
        self.drop_graph()
        self._setbacks, self._streak = min(max(self._setbacks, 1) + 1, 8), 0
        self._reason, self._wait = reason, steps or min(4 ** (self._setbacks - 1), _LONGEST_WAIT)

    def _warn(self, hazard: Hazard) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._log.warn(hazard)


def _located(hazard: Hazard, old: list[Operation], new: list[Operation]) -> Hazard | None:
    """A change of state, at the first operation that it has changed. `None` if there is none."""
    if (difference := first_difference(old, new)) is None:
        return None
    problem, place = difference
    return hazard._replace(problem=f"{problem} ({hazard.problem})", place=place)


def _mismatch(hazard: Hazard, more: str = "") -> _native.Mismatch:
    return _native.Mismatch(f"{hazard.place}: {hazard.problem}{more}; {hazard.advice}")
