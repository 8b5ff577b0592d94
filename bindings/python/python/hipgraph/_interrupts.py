"""Holds back what can happen at any moment: Ctrl-C, and the garbage collector."""

import gc
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def no_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class HeldInterrupts:
    """Inside this context, Ctrl-C takes effect only during `allow`, or at the end.

    So it cannot land halfway through a change of stream, pool or dispatch mode.
    """

    def __init__(self) -> None:
        self._is_allowed = self._is_pending = False
        self._handler: Any = None

    def __enter__(self) -> "HeldInterrupts":  # noqa: PYI034
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler = handler
            signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            if self._is_pending:
                self._handler(signal.SIGINT, None)

    def allow(self, work: Callable[[], T]) -> T:
        try:
            self._is_allowed = True
            return work()
        finally:
            self._is_allowed = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._is_allowed:
            self._is_pending = True
            return
        # The handler usually raises, and a second Ctrl-C must then wait for the clean-up.
        self._is_allowed = False
        self._handler(number, frame)
        self._is_allowed = True
