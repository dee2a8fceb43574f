"""Make the app end when its terminal is closed. Textual by itself may then block, or keep reading, for ever."""

import contextlib
import io
import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


class _OutputIgnoringErrors(io.FileIO):
    """A file whose writes never fail. An error would end Textual's writer thread, and the app would then block."""

    def write(self, data: Any) -> int:
        """Write the bytes. If that fails, drop them and report that all were written."""
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _send_sighup_when_terminal_closes() -> None:
    """Wait for the terminal to close, and then send this process SIGHUP. Under sudo or setsid the kernel does not."""
    terminal = select.poll()
    terminal.register(sys.stdin, 0)  # no events are asked for, since a hang-up is always reported
    terminal.poll()
    os.kill(os.getpid(), signal.SIGHUP)


@contextlib.contextmanager
def guarded_terminal() -> Iterator[None]:
    """Watch for the terminal to close, and make Textual draw on standard output. Run the app inside this.

    Textual draws on `sys.__stderr__`, but only standard output is known to be a terminal.
    """
    threading.Thread(target=_send_sighup_when_terminal_closes, daemon=True).start()
    original_stderr = sys.__stderr__
    output = io.BufferedWriter(_OutputIgnoringErrors(sys.stdout.fileno(), "w", closefd=False))
    sys.__stderr__ = io.TextIOWrapper(output, sys.stdout.encoding, "replace")  # type: ignore[misc]
    try:
        yield
    finally:
        sys.__stderr__ = original_stderr  # type: ignore[misc]


def resume_only_with_a_terminal() -> None:
    """Make Textual ignore SIGCONT once the terminal is gone. Call this after the app has started.

    A hang-up brings SIGCONT too, on which Textual would start its threads again.
    """
    textual_handler = signal.getsignal(signal.SIGCONT)
    if not callable(textual_handler):
        return

    def resume_if_terminal_is_open(number: int, frame: FrameType | None) -> None:
        if os.isatty(0):  # standard input
            textual_handler(number, frame)

    signal.signal(signal.SIGCONT, resume_if_terminal_is_open)
