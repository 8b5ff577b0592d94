"""Replay a PyTorch model's decode step as a graph, with no wrong result in silence.

`accelerate` speeds up a transformers model's `generate`, and `Engine` any step of your own.
"""

from ._accelerate import accelerate, restore
from ._benchmark import Rates, Report, benchmark
from ._engine import Engine, Stats
from ._hazard import EagerWarning
from ._native import Error, Mismatch, NotCaptured, __version__

__all__ = [
    "EagerWarning",
    "Engine",
    "Error",
    "Mismatch",
    "NotCaptured",
    "Rates",
    "Report",
    "Stats",
    "__version__",
    "accelerate",
    "benchmark",
    "restore",
]
