"""The result of one trial, and the memory that trials may use."""

from typing import Literal, NamedTuple

from gputop.commands.tune.space import Setting
from gputop.estimate.ranges import Estimate
from gputop.samples import ProbeFacts

# ok: it was measured. capped: it ran the same batch as a smaller setting, as when the data set is used up.
# no-steps: it ended or stalled before a step was timed. stopped: a signal or the budget cut it short.
Outcome = Literal["ok", "out-of-memory", "crashed", "no-steps", "capped", "stopped"]
FREE_MEMORY_MARGIN, USER_LIMIT_MARGIN = 0.1, 0.05  # the shares to leave unused


class Trial(NamedTuple):
    """What one run of the command with one setting gave."""

    setting: Setting
    outcome: Outcome
    throughput: Estimate | None = None  # samples a second, of all ranks
    memory_bytes: int | None = None  # the peak; for a trial that ran out, as far as it got
    has_range: bool = True  # the throughput has a confidence interval; a script that ends within a second gets none
    settled: bool = False  # its throughput is known precisely enough
    seconds: float = 0
    steps: int = 0  # that the throughput was measured over
    samples_per_step: float | None = None
    ranks: int = 0
    facts: ProbeFacts | None = None  # the job's set-up, as gputop's probe saw it from inside
    cause: str | None = None  # why it ended, in words
    log_tail: tuple[str, ...] = ()
    script_finished: bool = False  # the script ended by itself, without an error

    @property
    def rate(self) -> float:
        """Its throughput in samples a second, or 0 unless the trial succeeded."""
        return self.throughput.value if self.throughput and self.outcome == "ok" else 0

    @property
    def is_broken(self) -> bool:
        """Whether the script failed for a reason other than memory."""
        return self.outcome in ("crashed", "no-steps")


class MemoryBudget(NamedTuple):
    """The memory that a trial may use: the user's --memory-limit, or what is free on the GPU or the host."""

    limit_bytes: float | None = None
    source: Literal["flag", "gpu", "host"] = "flag"

    @property
    def with_margin_bytes(self) -> float | None:
        """The limit less a margin for a real run, with its longer sequences, evaluation and fragmentation."""
        if not self.limit_bytes:
            return None
        margin = USER_LIMIT_MARGIN if self.source == "flag" else FREE_MEMORY_MARGIN
        return self.limit_bytes * (1 - margin)

    @property
    def ceiling_bytes(self) -> float | None:
        """The most memory that a recommended setting may use: all of --memory-limit, or free memory less a margin."""
        return self.limit_bytes if self.source == "flag" else self.with_margin_bytes
