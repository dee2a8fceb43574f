"""Choose the next setting to try, by its expected improvement, and in the end the one to recommend."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from math import log2, pi, sqrt
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from gputop.commands.tune.memory_model import MemoryModel
from gputop.commands.tune.space import SearchSpace, Setting, nearest_batch
from gputop.commands.tune.throughput_model import ThroughputModel
from gputop.commands.tune.trial import MemoryBudget, Trial
from gputop.estimate.uncertainty import Floats

# Shares of the best throughput that a recommendation may give up.
SHORTFALL_FOR_SIZE = 0.02  # for a smaller setting; with noise and what the search missed, the total stays under 5%
SHORTFALL_FOR_MARGIN = 0.03  # for a margin of memory under the user's own limit

DOUBLING_COST = 0.007  # a batch that is twice as large must be this much faster, so the search stops at a plateau
MIN_GAIN = 0.009  # the expected gain in throughput that is worth a trial
# After this many trials for each placeholder, MIN_GAIN grows by this factor with each, or noise would never end it.
FREE_TRIALS, MIN_GAIN_GROWTH = 3, 1.4
NEARLY_BEST_GAIN = 0.85  # of the greatest expected gain: among such settings, the roundest batch is tried
MAX_BATCH_JUMP = 8  # times the largest batch that has run: predicted memory is not trusted beyond it
SHRINK_FACTOR = 4  # for the batch, while nothing has fitted


class Recommendation(NamedTuple):
    """The trial to recommend, and the fastest one that was allowed."""

    trial: Trial
    fastest: Trial
    is_tight: bool  # the recommended trial leaves less than the usual margin of memory


def _measured_within(trials: Sequence[Trial], limit_bytes: float | None) -> list[Trial]:
    """Return the trials that have a throughput and stayed within the memory limit, if there is one."""
    return [trial for trial in trials if trial.rate and (not limit_bytes or (trial.memory_bytes or 0) <= limit_bytes)]


def recommend(trials: Sequence[Trial], budget: MemoryBudget) -> Recommendation | None:
    """Recommend the smallest setting that is nearly as fast as the fastest, with a margin of memory if possible.

    Only trials within the memory budget count, unless there are none. A little more speed is given up to keep the
    margin than to get a smaller setting. Return None if no trial has a throughput.
    """
    allowed = _measured_within(trials, budget.ceiling_bytes) or _measured_within(trials, None)
    if not allowed:
        return None
    fastest = max(allowed, key=lambda trial: trial.rate)
    with_margin = _measured_within(allowed, budget.with_margin_bytes)

    def fast_enough(candidates: list[Trial], max_speed_loss: float) -> list[Trial]:
        return [trial for trial in candidates if trial.rate >= (1 - max_speed_loss) * fastest.rate]

    finalists = (
        fast_enough(with_margin, SHORTFALL_FOR_SIZE)
        or fast_enough(with_margin, SHORTFALL_FOR_MARGIN)
        or fast_enough(allowed, SHORTFALL_FOR_SIZE)
    )
    smallest = min(finalists, key=lambda trial: trial.setting)
    return Recommendation(smallest, fastest, is_tight=smallest not in with_margin)


def next_setting(space: SearchSpace, trials: Sequence[Trial], budget: MemoryBudget) -> Setting | None:
    """Return the setting to try next, or None once no expected gain in throughput is worth a trial."""
    if not trials:
        return space.first_setting
    allowed = [trial.setting for trial in _measured_within(trials, budget.ceiling_bytes)]
    if not allowed:
        return _smaller_setting(space, trials)
    best_so_far, gains = _expected_gains(space, trials, allowed, budget)
    best_gain = max(gains.values(), default=0)
    if best_gain < _gain_worth_a_trial(space, len(trials)):
        return None

    def preference(setting: Setting) -> tuple[bool, int, float]:
        """Prefer the batch size of the best setting so far, then the roundest batch size, then the greater gain."""
        return setting.batch == best_so_far.batch, -_odd_part(setting.batch), gains[setting]

    return max((setting for setting, gain in gains.items() if gain >= NEARLY_BEST_GAIN * best_gain), key=preference)


def _odd_part(batch: int) -> int:
    """Return what is left of a number without its factors of two: 1 for 64, 3 for 96. The less, the rounder it is."""
    while batch % 2 == 0:
        batch //= 2
    return batch


def _gain_worth_a_trial(space: SearchSpace, trial_count: int) -> float:
    """Return the least expected gain in throughput, as a fraction, that justifies another trial.

    It is MIN_GAIN for the first few trials of each placeholder. After those it grows with every trial, so that noise
    cannot keep the search going for ever.
    """
    trials_at_min_gain = FREE_TRIALS + sum(max(len(choices.values), FREE_TRIALS) for choices in space.others)
    return MIN_GAIN * MIN_GAIN_GROWTH ** max(trial_count - trials_at_min_gain, 0)


def _expected_gains(
    space: SearchSpace, trials: Sequence[Trial], allowed: Sequence[Setting], budget: MemoryBudget
) -> tuple[Setting, dict[Setting, float]]:
    """Return the best setting so far, and the expected gain from trying each untried setting that may fit in memory.

    `allowed` are the settings that have run within the memory budget. A gain is the expected improvement of Bayesian
    optimization, as a fraction of throughput, times the chance that the setting runs at all.
    """
    throughput_model = ThroughputModel(space, _measured_within(trials, None))
    memory_model = MemoryModel(trials, budget)

    def scores(setting: Setting) -> Floats:
        """Return the log throughput, less a small penalty for a larger batch, under each draw from the posterior."""
        return throughput_model.log_throughputs(setting) - DOUBLING_COST * log2(setting.batch)

    allowed_scores = np.array([scores(setting) for setting in allowed])
    best_so_far = allowed[int(allowed_scores.sum(axis=1).argmax())]
    scores_to_beat = allowed_scores.max(axis=0)
    gains = {}
    for setting in _candidates(space, trials, best_so_far, max(setting.batch for setting in allowed)):
        if chance := memory_model.chance_to_run(setting):
            sds = throughput_model.difference_sds(setting, best_so_far)
            gains[setting] = chance * _expected_improvement(scores(setting) - scores_to_beat, sds)
    return best_so_far, gains


def _candidates(
    space: SearchSpace, trials: Sequence[Trial], best_so_far: Setting, largest_batch: int
) -> Iterator[Setting]:
    """Yield the untried settings that differ from the best so far in the batch size, one other placeholder, or both.

    Batch sizes go up to MAX_BATCH_JUMP times `largest_batch`, the largest that has fitted in memory, and always include
    the next one above it. A variant is a choice of values for all the placeholders other than the batch size.
    """
    batches = space.batches or (1,)
    batches = batches[: max(bisect(batches, MAX_BATCH_JUMP * largest_batch), bisect(batches, largest_batch) + 1)]
    tried = {trial.setting for trial in trials}
    tried_variants = {setting.variant for setting in tried}
    for variant in space.neighbours(best_so_far.variant):
        # A new variant is first tried at the best batch size so far, so that only one thing changes at a time.
        for batch in batches if variant in tried_variants else [best_so_far.batch]:
            if Setting(batch, variant) not in tried:
                yield Setting(batch, variant)


def _expected_improvement(advantages: Floats, sds: Floats) -> float:
    """Return the mean of E[max(x, 0)] over normal variables x that have these means and standard deviations."""
    z = advantages / sds
    density = np.exp(-(z**2) / 2) / sqrt(2 * pi)
    return float(np.mean(sds * (z * ndtr(z) + density)))


def _smaller_setting(space: SearchSpace, trials: Sequence[Trial]) -> Setting | None:
    """Return what to try while no trial has fitted in memory, or None if nothing is left to try.

    That is a smaller batch size. Once there is none, it is another value for one of the other placeholders.
    """
    last = trials[-1].setting
    if smaller := [batch for batch in space.batches if batch < last.batch]:
        return last._replace(batch=nearest_batch(smaller, last.batch / SHRINK_FACTOR))
    tried = {trial.setting for trial in trials}
    others = (Setting(last.batch, variant) for variant in space.neighbours(trials[0].setting.variant))
    return next((setting for setting in others if setting not in tried), None)
