"""Load numpy and scipy without their pools of threads."""

import contextlib
import os
from collections.abc import Iterator

_VARIABLE = "OPENBLAS_NUM_THREADS"


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Make numpy and scipy use one thread, if they are first imported inside the `with` block.

    Otherwise each starts a thread for every core as it loads. Those only slow gputop's small matrices down, and can
    exceed a login node's limit on processes. The variable is put back afterwards, so that no child inherits it.
    """
    original = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = "1"
    try:
        yield
    finally:
        if original is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = original
