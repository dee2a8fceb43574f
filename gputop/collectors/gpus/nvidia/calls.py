"""Calls that fail one by one, and when to try each again."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml as nv

T = TypeVar("T")
RETRY_UNSUPPORTED_S = 60
_REFUSALS = (nv.NVML_ERROR_NOT_SUPPORTED, nv.NVML_ERROR_NO_PERMISSION, nv.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
_NO_DATA_YET = (nv.NVML_SUCCESS, nv.NVML_ERROR_NOT_FOUND, nv.NVML_ERROR_TIMEOUT)


OUT_OF_RANGE = "the driver's value is out of range"


def describe(error: Any) -> str:
    """The words for some codes come from the driver, which may not be able to give them."""
    try:
        return str(error)
    except nv.NVMLError:
        return f"NVML error {error.value}"


class Garbage(Exception):
    """A call succeeded, and its answer cannot be true."""


class Calls:
    """One GPU's calls. `problems` says why each unreadable thing is so; the tallies are for one poll."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}
        self.answers = self.faults = 0
        self.reported_lost = False
        self.reset_required = False  # some call has said so, since the reader last cleared this
        self.began_at = time.monotonic()  # the latest call, which shows whether a slow poll still moves
        self._retry_at: dict[tuple[str, int], float] = {}
        self._worked_last_time: set[tuple[str, int]] = set()
        self._last_errors: dict[str, int] = {}

    def begin_poll(self) -> None:
        self.answers = self.faults = 0
        self.reported_lost = False

    @property
    def lost(self) -> bool:
        """A dead GPU may answer Unknown instead of GpuIsLost."""
        return self.reported_lost or (self.faults > 0 and self.answers == 0)

    def is_unsupported(self, topic: str) -> bool:
        """Return whether the topic is unreadable because the GPU has no such thing."""
        return topic in self.problems and self._last_errors.get(topic) == nv.NVML_ERROR_NOT_SUPPORTED

    def ask(self, topic: str, handle: Any, *ways: Callable[[Any], T]) -> T | None:
        """The answer of the first way that works: a newer function, say, and then the one that it replaced."""
        self.began_at = time.monotonic()
        for position, way in enumerate(ways):
            key = topic, position
            if key in self._retry_at and self.began_at < self._retry_at[key]:
                continue
            try:
                answer = way(handle)
            except nv.NVMLError as error:
                if error.value in _NO_DATA_YET:
                    self.problems.pop(topic, None)
                    return None
                self._refused(key, error)
            except AttributeError:
                self._retry_at[key], self.problems[topic] = math.inf, "this nvidia-ml-py is too old for it"
            except UnicodeDecodeError:
                self.problems[topic] = "the driver's text is not UTF-8"
            except (Garbage, IndexError, MemoryError):  # the binding believes a count that the driver gives
                self.problems[topic] = OUT_OF_RANGE
            else:
                self.answers += 1
                self._worked_last_time.add(key)
                self.problems.pop(topic, None)
                return answer
        return None

    def _refused(self, key: tuple[str, int], error: Any) -> None:
        self.problems[key[0]], self._last_errors[key[0]] = describe(error), error.value
        if error.value == nv.NVML_ERROR_FUNCTION_NOT_FOUND:
            self._retry_at[key], self.problems[key[0]] = math.inf, "this driver is too old for it"
        elif error.value not in _REFUSALS:
            self.faults += 1
            self.reported_lost |= error.value == nv.NVML_ERROR_GPU_IS_LOST
            self.reset_required |= error.value == nv.NVML_ERROR_RESET_REQUIRED
        elif key not in self._worked_last_time:  # one refusal after good readings can be a glitch
            self._retry_at[key] = time.monotonic() + RETRY_UNSUPPORTED_S
        self._worked_last_time.discard(key)
