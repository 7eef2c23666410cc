"""Turns Ctrl-C into a flag, so that it never lands in the middle of bookkeeping."""

import signal
import threading
from collections.abc import Callable
from typing import Any


class Interrupts:
    """Inside `with`, Ctrl-C sets `pressed`. A second one raises, unless `work_at_stake`."""

    def __init__(self) -> None:
        self.pressed, self.work_at_stake = False, False

    def __enter__(self) -> "Interrupts":
        self._handler: Any = signal.getsignal(signal.SIGINT) if _on_main_thread() else None
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)

    def _handle(self, *signal_and_frame: Any) -> None:
        try:
            self._handler(*signal_and_frame)
        except KeyboardInterrupt:
            if self.pressed and not self.work_at_stake:
                raise
            self.pressed = True

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the user's code. That may hang, so a second Ctrl-C ends it, and returns `None`."""
        try:
            try:
                self.work_at_stake = not _on_main_thread()
                return function(*args)
            finally:
                self.work_at_stake = True
        except KeyboardInterrupt:
            self.pressed = self.work_at_stake = True


def _on_main_thread() -> bool:
    """No other thread receives signals."""
    return threading.current_thread() is threading.main_thread()
