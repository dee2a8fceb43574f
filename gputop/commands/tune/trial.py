"""What one trial came to."""

from typing import Literal, NamedTuple

from gputop.commands.tune.space import Setting
from gputop.estimate.ranges import Estimate
from gputop.samples import ProbeFacts

# ok: it was measured. capped: it ran the same batch as a smaller setting, as when the data set is used up.
# no-steps: it ended or stalled before a step was timed. stopped: a signal or the budget cut it short.
Outcome = Literal["ok", "out-of-memory", "crashed", "no-steps", "capped", "stopped"]
MARGIN, FLAG_MARGIN = 0.1, 0.05  # of the memory that there is, and of a limit that the user gave


class Trial(NamedTuple):
    setting: Setting
    outcome: Outcome
    throughput: Estimate | None = None  # samples a second, of all ranks
    memory_bytes: int | None = None  # the peak; of a trial that ran out, as far as it got
    has_range: bool = True  # a script that ends within a second or so gives too few reports for one
    settled: bool = False
    seconds: float = 0
    steps: int = 0  # that the throughput is of
    samples_per_step: float | None = None
    ranks: int = 0
    facts: ProbeFacts | None = None
    cause: str | None = None
    log_tail: tuple[str, ...] = ()

    @property
    def rate(self) -> float:
        return self.throughput.value if self.throughput and self.outcome == "ok" else 0


class Room(NamedTuple):
    """The memory that a trial may take."""

    limit_bytes: float | None = None
    source: Literal["flag", "gpu", "host"] = "flag"

    @property
    def roomy_bytes(self) -> float | None:
        """Leaves a margin for a longer run, with its longer sequences, evaluation and fragmentation."""
        return self.limit_bytes and self.limit_bytes * (1 - (FLAG_MARGIN if self.source == "flag" else MARGIN))

    @property
    def ceiling_bytes(self) -> float | None:
        """What may be recommended. A limit that the user chose may be approached, where the margin would cost speed."""
        return self.limit_bytes if self.source == "flag" else self.roomy_bytes
