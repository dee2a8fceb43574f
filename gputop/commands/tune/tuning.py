"""A whole search: its trials, and what is to be said of them."""

from dataclasses import dataclass, field
from math import log
from typing import Literal

from gputop import units
from gputop.commands.tune.search import Verdict, verdict_of
from gputop.commands.tune.space import BATCH, Space, filled
from gputop.commands.tune.trial import MARGIN, Room, Trial
from gputop.errors import GputopError

PROBED = ("workers", "precision")  # placeholders whose effect the probe reports as a fact
NOISY = 0.04  # a range that reaches further than this either side can change which setting wins


def _ran_alike(a: Trial, b: Trial) -> bool:
    """Whether the probe saw the same batch in both, although the command gave another."""
    if not (a.facts and b.facts and a.facts.batch_size and a.samples_per_step and b.samples_per_step):
        return False
    given, seen = b.setting.batch / a.setting.batch, b.samples_per_step / a.samples_per_step
    return a.facts.batch_size == b.facts.batch_size and abs(log(seen)) < abs(log(given)) / 2


@dataclass
class Tuning:
    words: list[str]
    space: Space
    room: Room = field(default_factory=Room)
    trials: list[Trial] = field(default_factory=list)
    ended: Literal["done", "budget", "signal", "failed"] = "done"
    error: GputopError | None = None
    seconds: float = 0
    on_host: bool = True
    busy_gpus: list[int] = field(default_factory=list)

    @property
    def measured(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.rate]

    @property
    def verdict(self) -> Verdict | None:
        return None if self.error else verdict_of(self.trials, self.room)

    @property
    def unit(self) -> str:
        counted = self.space.batches or all(trial.facts and trial.facts.batch_size for trial in self.measured)
        return "samples" if counted else "steps"

    def command(self, trial: Trial) -> list[str]:
        return filled(self.words, self.space.values(trial.setting))

    def add(self, trial: Trial) -> None:
        """Sets `error` if there is no point in going on."""
        earlier = self.measured
        alike = next((other for other in earlier if _ran_alike(other, trial)), None)
        if alike and alike.facts and len({other.setting.batch for other in earlier}) == 1:
            self.fail(
                "placeholder-ignored",
                f"The script ignores {{batch}}: given {alike.setting.batch} and {trial.setting.batch}, it ran batches "
                f"of {alike.facts.batch_size} both times. Check the flag's name, that no config overrides it, and "
                "that the data set is larger than that.",
            )
        elif alike and alike.facts and alike.setting.batch < trial.setting.batch:
            trial = trial._replace(outcome="capped", cause=f"it ran batches of {alike.facts.batch_size}")
        elif not earlier and trial.outcome in ("crashed", "no-steps"):
            what = "crashed with" if trial.outcome == "crashed" else "showed no steps:"
            label = self.space.label(trial.setting)
            self.fail(f"trial-{trial.outcome}", f"The trial of {label} {what} {(trial.cause or '').rstrip('.')}.")
        self.trials.append(trial)

    def fail(self, code: str, message: str) -> None:
        self.ended, self.error = "failed", GputopError(code, message)

    def conclude(self) -> None:
        if self.error or self.measured or self.ended == "signal":
            return
        if self.ended == "budget":
            doubt = ", and check that it is a PyTorch job: no step was seen" * (not any(t.facts for t in self.trials))
            self.fail("budget-spent", f"The budget ran out before a trial was measured. Give a larger --budget{doubt}.")
        else:
            smallest = self.space.label(min(trial.setting for trial in self.trials))
            cure = "Raise --memory-limit" if self.room.source == "flag" else "Try a smaller model or input"
            self.fail("out-of-memory", f"Every trial ran out of memory, down to {smallest}. {cure}.")

    def notes(self) -> list[str]:
        if (verdict := self.verdict) is None:
            return []
        knee, space = verdict.knee, self.space
        batch, values = knee.setting.batch, space.values(knee.setting)
        walls = [t.setting for t in self.trials if t.outcome == "out-of-memory"]
        near_wall = any(variant == knee.setting.variant and batch > (1 - MARGIN) * wall for wall, variant in walls)
        reach = knee.throughput.high / knee.rate - 1 if knee.throughput else 0
        said = {
            "The search was cut short, so a better setting may remain untried.": self.ended != "done",
            f"{units.gpus_are(self.busy_gpus)} in use by another job, which takes speed and memory from trials. "
            "Run this again once it has ended.": self.busy_gpus,
            "It leaves little memory to spare. Take a smaller batch if later steps or evaluation need more.": (
                verdict.tight or near_wall
            ),
            f"Its throughput did not settle (give or take {reach:.0%}), so close settings may be in the wrong "
            "order. Try a quieter machine, or a longer --trial-time.": reach > NOISY,
            "The script finished too soon for a range. Give it more steps for a surer result.": not knee.has_range,
            "That is the largest batch that was allowed, and a larger one may be faster.": (
                len(space.batches) > 1 and batch == space.batches[-1]
            ),
            **{
                f"The script seems to ignore {{{name}}}: the probe saw {seen} whatever its value.": True
                for name in PROBED
                if (seen := self._constant(name)) is not None
            },
            "A larger batch changes convergence: check the learning rate, and the loss for the samples seen.": (
                BATCH in values and not (knee.facts and knee.facts.workload == "infer")
            ),
            "Lower precision changes the numbers: check the model's quality.": (
                "precision" in values and knee.facts and knee.facts.precision not in (None, "fp32", "fp64")
            ),
        }
        return [note for note, applies in said.items() if applies]

    def _constant(self, name: str) -> object:
        given = {self.space.values(trial.setting).get(name) for trial in self.measured}
        seen = {trial.facts and getattr(trial.facts, name) for trial in self.measured}
        return seen.pop() if len(given) > 1 and len(seen) == 1 else None
