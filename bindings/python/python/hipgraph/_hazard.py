"""Why a step runs eagerly, where in the user's code that lies, and how the user is told."""

import os
import sys
import traceback
import warnings
from collections import Counter
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

import torch

CURES = {
    "read": "return the tensor from the step, and read it afterwards",
    "random": "draw outside the step, or pass the noise as an argument",
    "upload": "move it to the GPU before the step",
    "host_value": "pass what changes as a tensor on the GPU, or give each value its own bucket",
    "replaced_tensor": "change it in place with `copy_`, or pass it as an argument",
    "growing_cache": "give it its full size at the start, and write it in place",
    "side_effect": "do that outside the step, and return the tensors that you want to keep",
    "new_shape": "give each shape its own bucket",
    "shared_argument": "pass a clone of it, or the same tensor every time",
    "autograd": "call it under `torch.no_grad()`",
    "other_device": "keep the step on one GPU, and pass that to `Engine` as `device`",
    "unsupported": "do that outside the step",
    "over_budget": "raise `max_bytes`",
    "low_memory": "free some memory, or lower `max_bytes`",
    "capture_failed": "move waits and other calls that no capture allows out of the step",
}

_NOT_USERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


class EagerWarning(UserWarning):
    """A step runs eagerly, because no graph would give its result."""


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Hazard(NamedTuple):
    reason: str
    problem: str
    place: Place
    # Empty for the usual cure of its reason.
    cure: str = ""

    @property
    def advice(self) -> str:
        return self.cure or CURES[self.reason]

    def __str__(self) -> str:
        return f"{self.place}: {self.problem}, so the step runs eagerly; {self.advice}"


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return not (file.startswith(_NOT_USERS) or file.endswith("transformers/generation/utils.py"))


def users_frame() -> FrameType:
    """The innermost caller that is not PyTorch, this package or `generate` itself."""
    frame = sys._getframe(1)
    while not is_users(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return frame


def here() -> Place:
    frame = users_frame()
    return Place(frame.f_code.co_filename, frame.f_lineno)


def may_be_the_captures(error: BaseException) -> bool:
    """Whether an eager step might not have raised `error`."""
    names_it = isinstance(error, RuntimeError) and "captur" in str(error).lower()
    return names_it or isinstance(error, torch.OutOfMemoryError)


def failed_capture(error: BaseException) -> Hazard:
    if isinstance(error, torch.OutOfMemoryError):
        return Hazard("low_memory", "there is too little memory for a graph", raised_at(error))
    cause = str(error).partition("\n")[0]
    return Hazard("capture_failed", f"the capture failed ({cause})", raised_at(error))


def raised_at(error: BaseException) -> Place:
    frames = traceback.walk_tb(error.__traceback__)
    places = [Place(frame.f_code.co_filename, line) for frame, line in frames]
    return next((place for place in reversed(places) if is_users(place.file)), None) or here()


class Log:
    """Counts an engine's eager steps, and warns once of each cause."""

    def __init__(self) -> None:
        self.eager: Counter[str] = Counter()
        self._told: set[tuple[str, Place]] = set()

    def warn(self, hazard: Hazard) -> None:
        if (hazard.reason, hazard.place) not in self._told:
            self._told.add((hazard.reason, hazard.place))
            warnings.warn_explicit(str(hazard), EagerWarning, *hazard.place)
