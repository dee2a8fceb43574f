"""Predict how likely a setting is to run, from the memory that trials used and from those that failed."""

from collections.abc import Sequence
from math import log
from statistics import NormalDist
from typing import NamedTuple

from gputop.commands.tune.space import Setting, Variant
from gputop.commands.tune.trial import MemoryBudget, Trial

# Standard deviations, as shares: of the growth that a line predicts, and of the peak that it starts from.
GROWTH_SD, PEAK_SD = 0.06, 0.01
BORROWED_GROWTH_SD, BORROWED_PEAK_SD = 0.4, 0.2  # the same, where the figure is another variant's
MIN_BATCH_RATIO = 1.5  # two batches closer than this give a poor slope
OTHER_VARIANT_FACTOR = 1.5  # times a batch that ran out: another variant, such as a lower precision, may get this far
ASSUMED_SAFE_SHARE = 0.25  # of a batch that failed, if no smaller one has run
MIN_CHANCE = 0.05  # a lower chance counts as none


class Peak(NamedTuple):
    """The peak memory of a trial that ran."""

    batch: int
    memory_bytes: int


def _bytes_per_sample(peaks: Sequence[Peak], batch: int) -> float | None:
    """Return the slope of peak memory near a batch size, or None without two peaks that are far enough apart.

    The slope is local because the peak is no straight line: at small batches the optimizer's step sets it.
    """
    nearest, *others = sorted(peaks, key=lambda peak: abs(log(peak.batch / batch)))
    for other in others:
        if abs(log(other.batch / nearest.batch)) >= log(MIN_BATCH_RATIO):
            return max((other.memory_bytes - nearest.memory_bytes) / (other.batch - nearest.batch), 0)
    return None


class MemoryModel:
    """What the trials so far say about the memory that other settings need, and whether they would run."""

    def __init__(self, trials: Sequence[Trial], budget: MemoryBudget) -> None:
        self._ceiling_bytes = budget.ceiling_bytes
        self._succeeded = [trial.setting for trial in trials if trial.rate]
        self._failed_trials = [trial for trial in trials if not trial.rate]
        self._peaks: dict[Variant, list[Peak]] = {}
        for trial in trials:
            if trial.rate and trial.memory_bytes:
                self._peaks.setdefault(trial.setting.variant, []).append(Peak(trial.setting.batch, trial.memory_bytes))

    def peak_bytes(self, setting: Setting) -> NormalDist | None:
        """Predict a setting's peak memory as the nearest measured peak plus a slope times the difference in batch size.

        A variant is the values of the placeholders other than the batch size. The peak and the slope each come from the
        most similar variant that has one, and are less certain if that is not the setting's own. Return None if no
        slope is known yet.
        """
        batch, variant = setting
        by_similarity = sorted(self._peaks, key=lambda other: (sum(a != b for a, b in zip(other, variant)), other))
        for slope_variant in by_similarity:
            slope = _bytes_per_sample(self._peaks[slope_variant], batch)
            if slope is not None:
                break
        else:
            return None
        peak_variant = by_similarity[0]
        nearest = min(self._peaks[peak_variant], key=lambda peak: abs(peak.batch - batch))
        growth_bytes = slope * (batch - nearest.batch)
        growth_sd = GROWTH_SD if slope_variant == variant else BORROWED_GROWTH_SD
        peak_sd = PEAK_SD if peak_variant == variant else BORROWED_PEAK_SD
        sd_bytes = growth_sd * abs(growth_bytes) + peak_sd * nearest.memory_bytes
        return NormalDist(nearest.memory_bytes + growth_bytes, sd_bytes)

    def chance_to_run(self, setting: Setting) -> float:
        """Return the probability that a setting fits in memory and does not repeat an earlier failure."""
        after_failures = [self._chance_after_failure(failed, setting) for failed in self._failed_trials]
        chance = min([self._chance_to_fit(setting), *after_failures])
        return chance if chance > MIN_CHANCE else 0

    def _chance_to_fit(self, setting: Setting) -> float:
        """Return the probability that the predicted peak is within the memory budget, or 1 if either is unknown."""
        peak = self.peak_bytes(setting)
        return peak.cdf(self._ceiling_bytes) if peak and self._ceiling_bytes else 1

    def _batches_that_ran(self, variant: Variant) -> list[int]:
        """Return the batch sizes that have run successfully with these values of the other placeholders."""
        return [setting.batch for setting in self._succeeded if setting.variant == variant]

    def _chance_after_failure(self, failed: Trial, setting: Setting) -> float:
        """Return the probability that a setting runs, judging by one failed trial alone.

        Unless a crash has another likely cause, the failure is taken to show a limit on the batch size. The chance then
        falls from 1 to 0, on a log scale, between the largest batch that ran and the one that failed. Another variant
        (other values for the remaining placeholders, such as a lower precision) may need less memory, so its limit is
        put higher.
        """
        if failed.is_broken and (avoids_crash := self._avoids_crash(failed.setting, setting)) is not None:
            return float(avoids_crash)
        failed_batch = failed.setting.batch
        ran = self._batches_that_ran(failed.setting.variant)
        if failed.outcome == "out-of-memory" and setting.variant != failed.setting.variant:
            if any(batch >= failed_batch for batch in self._batches_that_ran(setting.variant)):
                return 1
            failed_batch = round(failed_batch * OTHER_VARIANT_FACTOR)
            ran = [other.batch for other in self._succeeded]
        safe_batch = max((batch for batch in ran if batch < failed_batch), default=ASSUMED_SAFE_SHARE * failed_batch)
        chance = min(max(log(failed_batch / setting.batch) / log(failed_batch / safe_batch), 0), 1)
        # If the predicted peak memory already explains the failure, leave smaller batches to that prediction.
        if self._chance_to_fit(failed.setting) < MIN_CHANCE:
            return float(chance > 0)
        return chance

    def _avoids_crash(self, crashed: Setting, setting: Setting) -> bool | None:
        """Return whether a setting avoids the likely cause of a crash, or None if that seems to be too large a batch.

        A setting's `variant` has one value for each placeholder other than the batch size.
        """
        suspect_positions = [
            position
            for position, value in enumerate(crashed.variant)
            if all(other.variant[position] != value for other in self._succeeded)
        ]
        if suspect_positions:  # values that have never run: the script may not accept one of them
            return any(setting.variant[position] != crashed.variant[position] for position in suspect_positions)
        ran = self._batches_that_ran(crashed.variant)
        if not ran:  # each value has run, but never this combination
            return setting.variant != crashed.variant
        if crashed.batch < min(ran):  # too small a batch, as for batch normalization of one sample
            return setting.batch > crashed.batch
        if crashed.batch < max(ran):  # both smaller and larger batches ran, so the crash says nothing about others
            return True
        return None
