"""The state of a whole search: its trials, why it ended, and the notes on its recommendation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import log
from typing import Literal

from gputop import units
from gputop.commands.tune.search import Recommendation, recommend
from gputop.commands.tune.space import SearchSpace, fill_placeholders
from gputop.commands.tune.trial import FREE_MEMORY_MARGIN, MemoryBudget, Trial
from gputop.errors import GputopError

PROBED_PLACEHOLDERS = ("workers", "precision")  # the probe reports these under the same names
NOISY_HALF_RANGE = 0.04  # a range that reaches further than this either side can change which setting wins


def _batch_run_by_both(a: Trial, b: Trial) -> int | None:
    """Return the batch size that both trials really ran although they were given different ones, or else None.

    `facts.batch_size` is what gputop's probe saw inside the job.
    """
    if not (a.facts and b.facts and a.samples_per_step and b.samples_per_step):
        return None
    # A script may keep its micro-batch and reach the given size by gradient accumulation. So the samples in each
    # optimizer step must also have changed far less than the given batch size did.
    given_change = abs(log(b.setting.batch / a.setting.batch))
    seen_change = abs(log(b.samples_per_step / a.samples_per_step))
    if a.facts.batch_size == b.facts.batch_size and seen_change < given_change / 2:
        return a.facts.batch_size
    return None


@dataclass
class Tuning:
    """One search, as far as it has got."""

    template: list[str]  # the user's command, with its placeholders
    space: SearchSpace
    memory_budget: MemoryBudget = field(default_factory=MemoryBudget)
    global_batch: int | None = None  # the user's --global-batch
    trials: list[Trial] = field(default_factory=list)
    ended: Literal["done", "budget", "signal", "failed"] = "done"
    error: GputopError | None = None
    seconds: float = 0
    uses_host_memory: bool = True
    busy_gpus: list[int] = field(default_factory=list)  # the indices of those that another job used

    @property
    def measured(self) -> list[Trial]:
        """The trials that have a throughput."""
        return [trial for trial in self.trials if trial.rate]

    @property
    def recommendation(self) -> Recommendation | None:
        """The best setting so far, unless the search has failed or measured nothing."""
        return None if self.error else recommend(self.trials, self.memory_budget)

    @property
    def unit(self) -> str:
        """What throughput counts: "samples" if the batch size is searched or was seen in every trial, else "steps"."""
        knows_batches = self.space.batches or all(trial.facts and trial.facts.batch_size for trial in self.measured)
        return "samples" if knows_batches else "steps"

    @property
    def unexpected_ranks(self) -> int | None:
        """The number of ranks in the latest trial, if the global batch was divided among another number."""
        trial = self.trials[-1]
        if not (self.global_batch and self.space.samples_per_rank and trial.rate and trial.facts):
            return None
        ranks = trial.facts.world_size or trial.ranks
        return ranks if ranks * self.space.samples_per_rank != self.global_batch else None

    def command(self, trial: Trial) -> list[str]:
        """Return the command that a trial ran."""
        return fill_placeholders(self.template, self.space.values(trial.setting))

    def add(self, trial: Trial) -> None:
        """Record a trial, and fail the search if there is no point in going on.

        That is so if the script crashes or takes no training step before any trial has worked, or if it ignores the
        batch size that it is given.
        """
        if trial.is_broken and not self.measured:
            what = "crashed with" if trial.outcome == "crashed" else "showed no steps:"
            label = self.space.label(trial.setting)
            self._fail(f"trial-{trial.outcome}", f"The trial of {label} {what} {(trial.cause or '').rstrip('.')}.")
        self.trials.append(self._check_batch_was_used(trial))

    def _check_batch_was_used(self, trial: Trial) -> Trial:
        """Return the trial, marked "capped" if it really ran the same batch size as an earlier one that was given less.

        That happens when the data set is smaller than the batch. If only one batch size had been tried before, the
        script seems to ignore {batch} altogether, and the search fails.
        """
        for earlier in self.measured:
            if actual_batch := _batch_run_by_both(earlier, trial):
                break
        else:
            return trial
        if len({other.setting.batch for other in self.measured}) == 1:
            self._fail(
                "placeholder-ignored",
                f"The script ignores {{batch}}: given {earlier.setting.batch} and {trial.setting.batch}, it ran "
                f"batches of {actual_batch} both times. Check the flag's name, that no config overrides it, and "
                "that the data set is larger than that.",
            )
        elif earlier.setting.batch < trial.setting.batch:
            return trial._replace(outcome="capped", cause=f"it ran batches of {actual_batch}")
        return trial

    def _fail(self, code: str, message: str) -> None:
        self.ended, self.error = "failed", GputopError(code, message)

    def fail_if_nothing_measured(self) -> None:
        """At the end, fail a search that has no result, with the reason, unless the user stopped it."""
        if self.error or self.measured or self.ended == "signal":
            return
        if self.ended == "budget":
            fix = "Give a larger --budget"
            if not any(trial.facts for trial in self.trials):
                fix += ", and check that it is a PyTorch job: no step was seen"
            self._fail("budget-spent", f"The budget ran out before a trial was measured. {fix}.")
        else:
            smallest = self.space.label(min(trial.setting for trial in self.trials))
            fix = "Raise --memory-limit" if self.memory_budget.source == "flag" else "Try a smaller model or input"
            self._fail("out-of-memory", f"Every trial ran out of memory, down to {smallest}. {fix}.")

    def notes(self) -> list[str]:
        """Return what the user should know before following the recommendation."""
        recommendation = self.recommendation
        if recommendation is None:
            return []
        return [
            *self._notes_on_measuring(recommendation),
            *self._notes_on_ignored_placeholders(),
            *self._notes_on_quality(recommendation.trial),
        ]

    def _notes_on_measuring(self, recommendation: Recommendation) -> Iterator[str]:
        """Yield the reasons why the recommended setting may not be the best, or may not fit in a longer run."""
        trial, batches = recommendation.trial, self.space.batches
        if self.ended != "done":
            yield "The search was cut short, so a better setting may remain untried."
        if self.busy_gpus:
            yield (
                f"{units.gpus_are(self.busy_gpus)} in use by another job, which takes speed and memory from trials. "
                "Run this again once it has ended."
            )
        if recommendation.is_tight or self._is_near_out_of_memory(trial):
            yield "It leaves little memory to spare. Take a smaller batch if later steps or evaluation need more."
        half_range = trial.throughput.high / trial.rate - 1 if trial.throughput else 0
        if half_range > NOISY_HALF_RANGE:
            yield (
                f"Its throughput did not settle (give or take {half_range:.0%}), so close settings may be in the wrong "
                "order. Try a quieter machine, or a longer --trial-time."
            )
        if not trial.has_range:
            yield "The script finished too soon for a range. Give it more steps for a surer result."
        is_whole_step = trial.setting.batch == self.space.samples_per_rank
        if len(batches) > 1 and trial.setting.batch == batches[-1] and not is_whole_step:
            yield "That is the largest batch that was allowed, and a larger one may be faster."

    def _is_near_out_of_memory(self, trial: Trial) -> bool:
        """Return whether a batch only slightly larger than this trial's ran out of memory.

        Only trials with the same `variant`, which is the values of all the other placeholders, are compared.
        """
        return any(
            other.outcome == "out-of-memory"
            and other.setting.variant == trial.setting.variant
            and trial.setting.batch > (1 - FREE_MEMORY_MARGIN) * other.setting.batch
            for other in self.trials
        )

    def _notes_on_ignored_placeholders(self) -> Iterator[str]:
        """Yield a note for each placeholder that was given several values, while the job always ran with the same one.

        `trial.facts` has the values that gputop's probe saw inside the job.
        """
        for name in PROBED_PLACEHOLDERS:
            given = {self.space.values(trial.setting).get(name) for trial in self.measured}
            observed = {getattr(trial.facts, name) if trial.facts else None for trial in self.measured}
            if len(given) > 1 and len(observed) == 1 and (value := observed.pop()) is not None:
                yield f"The script seems to ignore {{{name}}}: the probe saw {value} whatever its value."

    def _notes_on_quality(self, trial: Trial) -> Iterator[str]:
        """Yield the ways in which the trial's setting may change the model's results."""
        is_inference = trial.facts and trial.facts.workload == "infer"
        if self.space.samples_per_rank:
            steps = self.space.samples_per_rank // trial.setting.batch
            if trial.facts and trial.facts.accumulation_steps not in (None, steps):
                yield (
                    f"The global batch may not be {self.global_batch}: given {{accum}} = {steps}, the script took "
                    f"{trial.facts.accumulation_steps} passes for each optimizer step. Check the flag's name."
                )
        elif self.space.batches and not is_inference:
            yield "A larger batch changes convergence: check the learning rate, and the loss for the samples seen."
        precision = trial.facts.precision if trial.facts else None
        if "precision" in self.space.names and precision and precision not in ("fp32", "fp64"):
            yield "Lower precision changes the numbers: check the model's quality."
