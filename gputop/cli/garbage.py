"""When the garbage collector runs."""

import contextlib
import gc
from collections.abc import Iterator


def before_imports() -> None:
    """They make many objects and no garbage."""
    gc.disable()
    gc.set_threshold(50_000)


def after_imports() -> None:
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def late_imports() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        after_imports()


def before_exit() -> None:
    """Or the interpreter's last act is to search all its modules for garbage, several times."""
    gc.freeze()


def for_the_long_run() -> None:
    """What exists by now is there to stay, and new garbage must not pile up for days."""
    gc.freeze()
    gc.set_threshold(5000)
