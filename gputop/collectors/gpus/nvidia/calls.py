"""Make NVML calls so that each can fail without the others, and remember which are not worth repeating."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml as nv

T = TypeVar("T")
RETRY_REFUSED_S = 60  # a call that the driver refuses is not repeated sooner
OUT_OF_RANGE = "the driver's value is out of range"
# Errors which mean that the call is not available here, rather than that something is wrong with the GPU.
_REFUSAL_CODES = (nv.NVML_ERROR_NOT_SUPPORTED, nv.NVML_ERROR_NO_PERMISSION, nv.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
_NO_DATA_YET = (nv.NVML_SUCCESS, nv.NVML_ERROR_NOT_FOUND, nv.NVML_ERROR_TIMEOUT)

_GetterKey = tuple[str, int]  # a topic, and a getter's position among those for the topic


def describe_error(error: Any) -> str:
    """Return the text of an NVMLError, or its number if the text must come from the driver and that call fails too."""
    try:
        return str(error)
    except nv.NVMLError:
        return f"NVML error {error.value}"


class InvalidValue(Exception):
    """An NVML call succeeded, but returned a value that cannot be true."""


class NvmlCaller:
    """Makes the NVML calls for one device, and keeps track of their failures.

    A topic is the name of what a call reads, such as "power_w", as `gputop doctor` shows it.
    """

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}  # why each unreadable topic is unreadable
        self.reset_required = False  # a call has said that the GPU needs a reset, since the reader last cleared this
        self.last_call_at = time.monotonic()
        # These three describe the calls since `begin_poll`.
        self.fault_count = 0
        self._success_count = 0
        self._reported_lost = False
        self._retry_at: dict[_GetterKey, float] = {}
        self._worked_last_time: set[_GetterKey] = set()
        self._last_error_codes: dict[str, int] = {}  # by topic

    def begin_poll(self) -> None:
        """Reset the counts of successful and failed calls, so that `gpu_is_lost` judges only this poll's calls."""
        self._success_count = self.fault_count = 0
        self._reported_lost = False

    @property
    def gpu_is_lost(self) -> bool:
        """Whether a call in this poll said that the GPU is lost, or every call failed.

        The second test is needed because a dead GPU may answer only "Unknown Error".
        """
        return self._reported_lost or (self.fault_count > 0 and self._success_count == 0)

    def is_unsupported(self, topic: str) -> bool:
        """Return whether a value, such as "power_w", is unreadable because the GPU does not support it."""
        return topic in self.problems and self._last_error_codes.get(topic) == nv.NVML_ERROR_NOT_SUPPORTED

    def read(self, topic: str, handle: Any, *getters: Callable[[Any], T]) -> T | None:
        """Call each getter with `handle` until one works, and return its value.

        `topic` names what is read, such as "power_w". The getters are alternatives, such as a new NVML function and the
        one that it replaced. One that the driver refused recently is skipped. If none works, return None and note the
        reason in `problems`. If the driver only has no data yet, return None with no problem noted.
        """
        self.last_call_at = time.monotonic()
        for position, getter in enumerate(getters):
            key = topic, position
            if key in self._retry_at and self.last_call_at < self._retry_at[key]:
                continue
            try:
                value = getter(handle)
            except nv.NVMLError as error:
                if error.value in _NO_DATA_YET:
                    self.problems.pop(topic, None)
                    return None
                self._record_error(key, error)
            except AttributeError:
                self._retry_at[key] = math.inf
                self.problems[topic] = "this nvidia-ml-py is too old for it"
            except UnicodeDecodeError:
                self.problems[topic] = "the driver's text is not UTF-8"
            except (InvalidValue, IndexError, MemoryError):  # pynvml sizes and indexes arrays by the driver's counts
                self.problems[topic] = OUT_OF_RANGE
            else:
                self._success_count += 1
                self._worked_last_time.add(key)
                self.problems.pop(topic, None)
                return value
        return None

    def _record_error(self, key: _GetterKey, error: Any) -> None:
        """Note why an NVML call failed, and decide when to make it again.

        A function that the driver lacks is never called again. A refusal, such as "not supported", is retried after a
        pause. Any other error counts as a fault of the GPU.
        """
        topic, _ = key
        self.problems[topic] = describe_error(error)
        self._last_error_codes[topic] = error.value
        if error.value == nv.NVML_ERROR_FUNCTION_NOT_FOUND:
            self._retry_at[key] = math.inf
            self.problems[topic] = "this driver is too old for it"
        elif error.value not in _REFUSAL_CODES:
            self.fault_count += 1
            self._reported_lost |= error.value == nv.NVML_ERROR_GPU_IS_LOST
            self.reset_required |= error.value == nv.NVML_ERROR_RESET_REQUIRED
        elif key not in self._worked_last_time:  # one refusal after good readings can be a glitch
            self._retry_at[key] = time.monotonic() + RETRY_REFUSED_S
        self._worked_last_time.discard(key)
