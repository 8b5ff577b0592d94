"""Times a step eagerly and by replay, and checks that both give the same result."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from . import _native
from ._engine import Engine, Stats
from ._values import map_tensors


class Rates(NamedTuple):
    """Tokens per second over the timed passes of one mode."""

    median: float
    slowest: float
    fastest: float


@dataclass(frozen=True)
class Report:
    """The speeds of two modes that gave the same results. It prints as a table."""

    eager: Rates
    replay: Rates
    stats: Stats
    """The engine's totals, which show whether the step was replayed at all."""
    _table: str = field(repr=False)

    @property
    def ratio(self) -> float:
        """How many times as fast replay is as eager, by their medians."""
        return self.replay.median / self.eager.median

    def __str__(self) -> str:
        return self._table


def benchmark(
    step: Callable[..., Any],
    /,
    *args: Any,
    steps: int = 100,
    reset: Callable[[], object] | None = None,
    read: Callable[[], object] | None = None,
    tokens_per_step: int = 1,
    rounds: int = 7,
    warm_up_rounds: int = 2,
    device: torch.device | str | int | None = None,
) -> Report:
    """Times `step(*args)`, called directly and through an engine.

    A pass calls `reset`, the step `steps` times, and then `read`. Only the steps are timed. A round
    is a pass in each mode, and their order alternates.

    Args:
        reset: Puts back all the state that the step changes.
        read: Returns the pass's result. The default is what the last step returned.
        tokens_per_step: The step's batch size.
        warm_up_rounds: The rounds at the start, which are checked but not timed.

    Raises:
        Mismatch: A pass gave other bits than the first eager pass.
    """
    if min(steps, tokens_per_step, rounds, warm_up_rounds) < 1:
        raise ValueError("steps, tokens_per_step, rounds and warm_up_rounds must be at least 1")
    engine = Engine(device)

    def now() -> float:
        if engine._gpu and torch.cuda.is_initialized():
            torch.cuda.synchronize(engine._gpu.device)
        return time.perf_counter()

    def run_pass(replays: bool) -> tuple[bytes, float]:
        if reset:
            reset()
        start = now()
        for _ in range(steps):
            results = engine.step("step", step, *args) if replays else step(*args)
        seconds = now() - start
        return _digest(read() if read else results), seconds

    eager, replay, table = _native.run_passes(
        run_pass, steps, tokens_per_step, rounds, warm_up_rounds
    )
    return Report(Rates(*eager), Rates(*replay), engine.stats(), table)


def _digest(results: Any) -> bytes:
    digest = hashlib.sha256()

    def add(tensor: torch.Tensor) -> torch.Size:
        flat = tensor.detach().flatten().to("cpu", copy=True).contiguous()
        digest.update(bytes(flat.view(torch.uint8).tolist()))
        return tensor.shape

    digest.update(repr(map_tensors(add, results)).encode())
    return digest.digest()
