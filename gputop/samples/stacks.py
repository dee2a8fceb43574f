"""The records of a job's Python stacks. A stack is reduced to one `Place` as it is collected."""

from collections.abc import Container
from typing import Literal, NamedTuple

MAX_PLACES = 64  # in one record, which is the most that a snapshot allows

Activity = Literal[
    "host",  # any other work, which would keep a GPU waiting
    "model",  # the forward pass, the backward pass or the optimizer
    "tensor",  # a line of tensor operations outside the model
    "sync",  # a line that waits for the GPU, as with `.item()`
    "collective",  # an exchange with other ranks
    "loading",  # a DataLoader makes a batch
    "loader-wait",  # a DataLoader waits for its workers
    "saving",
    "evaluating",
    "framework",  # a trainer's own bookkeeping, an import or a compilation
]
# Why a job's stacks cannot be read.
Refusal = Literal["other-user", "yama", "yama-strict", "container", "protected", "no-py-spy", "unreadable"]


class Place(NamedTuple):
    """Where a thread is: its innermost frame in the user's own code, and what it does there."""

    file: str
    line: int
    function: str
    activity: Activity = "host"
    call: str | None = None  # the library call that it is in, such as "torch.save"
    is_library: bool = False  # the stack has none of the user's code, so this is a frame of the program that it runs

    @property
    def address(self) -> str:
        """The file and line, such as "train.py:42"."""
        return f"{self.file}:{self.line}"

    @property
    def label(self) -> str:
        """The address with what runs there, such as "train.py:42 (save_state, torch.save)"."""
        names = ", ".join(name for name in (self.function, self.call) if name and name != "<module>")
        return f"{self.address} ({names})" if names else self.address

    def is_in_same_function(self, other: "Place") -> bool:
        """Return whether both places are in one function and do the same kind of work, as the lines of a loop do."""
        return (self.file, self.function, self.activity) == (other.file, other.function, other.activity)


class JobStacks(NamedTuple):
    """Where the main thread of one of a job's processes was during a few seconds, or why that cannot be read.

    The period is a sequence of spans, each of which was spent in one place.
    """

    job: str  # its id
    pid: int | None = None  # of a rank
    is_worker: bool = False  # the thread is that of one of the rank's DataLoader workers
    age_ms: int = 0  # how long the period began before the first sample that has this record
    samples: int = 0  # how many times the stack was read
    places: tuple[Place, ...] = ()
    span_places: tuple[int, ...] = ()  # for each span, an index into `places`
    spans_ms: tuple[int, ...] = ()
    model_ran: bool = False  # gputop's probe saw a call of the model, which may be too short for any sample
    wakeups: int | None = None  # how often the thread has woken from sleep since its process began
    refusal: Refusal | None = None

    def belongs_to(self, pids: Container[int], jobs: Container[str]) -> bool:
        """Return whether this record is of one of `jobs`."""
        return self.job in jobs

    @property
    def spans(self) -> list[tuple[Place, float]]:
        """Each span's place and seconds, in order. A span of a damaged record that has no place is left out."""
        spans = zip(self.span_places, self.spans_ms)
        return [(self.places[index], span_ms / 1000) for index, span_ms in spans if index < len(self.places)]
