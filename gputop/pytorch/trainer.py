"""The probe as a callback of Hugging Face's Trainer."""

import importlib
from typing import Any

from gputop.pytorch.api import Probing

Callback: Any = importlib.import_module("transformers").TrainerCallback


class GputopCallback(Callback):  # type: ignore[misc]
    """Has gputop time the job's steps, from the beginning of training to its end."""

    def __init__(self) -> None:
        self._probing = Probing()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._probing.__enter__()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._probing.__exit__()
