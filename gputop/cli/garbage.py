"""Keep the garbage collector away from imports, which make many objects and no garbage.

This saves about a tenth of a start, both of the monitor and of `gputop --json`.
"""

import contextlib
import gc
from collections.abc import Iterator


def pause() -> None:
    """Stop collecting garbage until `resume` is called."""
    gc.disable()


def resume() -> None:
    """Undo `pause`. The objects that exist by now are taken to be permanent, so later collections skip them."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Collect no garbage within the block, which should hold only imports."""
    pause()
    try:
        yield
    finally:
        resume()
