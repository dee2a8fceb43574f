"""The probe as a callback of Lightning's Trainer."""

import importlib
import sys
from typing import Any

from gputop.pytorch.api import Probing

# Lightning is published as two packages, and neither accepts the other's callbacks.
_NAME = "pytorch_lightning" if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules else "lightning"
Callback: Any = importlib.import_module(_NAME).Callback


class GputopCallback(Callback):  # type: ignore[misc]
    """Has gputop time the job's steps, from the Trainer's setup until its teardown or an exception."""

    def __init__(self) -> None:
        self._probing = Probing()

    def setup(self, *_: Any, **__: Any) -> None:
        self._probing.__enter__()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._probing.__exit__()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._probing.__exit__(type(exception), exception)
