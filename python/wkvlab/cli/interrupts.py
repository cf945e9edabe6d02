"""Makes one Ctrl-C end the command quietly, whatever it lands in."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any, NoReturn

STATUS = 130
GRACE = 3.0
"""Seconds for clean-up. They run out only where other code has swallowed the interrupt."""


def _leave() -> NoReturn:
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        sys.stdout.flush()
    os._exit(STATUS)


def _is_importing(frame: FrameType | None) -> bool:
    return any(f.f_code.co_name == "_find_and_load" for f, _ in traceback.walk_stack(frame))


def _leave_on_interrupt(unraisable: Any) -> None:
    """An exception in a finalizer would be printed, and then dropped."""
    if unraisable.exc_type is KeyboardInterrupt:
        _leave()
    sys.__unraisablehook__(unraisable)


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second one would cut the clean-up short
    # A compiled module that is starting turns an exception into an ImportError, or aborts. So
    # commands import nothing while they have a file half written.
    if _is_importing(frame):
        _leave()
    sys.unraisablehook = _leave_on_interrupt
    deadline = threading.Timer(GRACE, os._exit, [STATUS])
    deadline.daemon = True
    deadline.start()
    raise KeyboardInterrupt


def take_over() -> None:
    """For the rest of the process. A job that a shell has told to ignore Ctrl-C still does."""
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _stop)


def leave_at_once() -> None:
    """For when the work is done, and an exception would only land in Python's own shutdown."""
    if signal.getsignal(signal.SIGINT) is _stop:
        signal.signal(signal.SIGINT, lambda *_: _leave())
