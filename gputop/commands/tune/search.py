"""The next setting to try, and the one to recommend."""

from bisect import bisect
from collections.abc import Sequence
from math import erf, exp, log, log2, pi, sqrt
from typing import NamedTuple

from gputop.commands.tune.curves import Belief
from gputop.commands.tune.memory_limit import MemoryLimit
from gputop.commands.tune.space import Setting, Space
from gputop.commands.tune.trial import Room, Trial

KNEE = 0.02  # so that with noise, and with what the search has missed, the shortfall stays under 5%
MARGIN_COST = 0.03  # of the best throughput: the most that is given up for a margin under the user's own limit
DOUBLING_COST = 0.007  # a batch that is twice as large has to be this much faster, which aims the search at the knee
WORTH_A_TRIAL = 0.009  # the expected gain
FREE_TRIALS, DEARER = 3, 1.4  # for each placeholder; each further one has to promise more, or noise would never end it
NEARLY_AS_GOOD = 0.85  # of the greatest expected gain: among these the roundest batch is tried
REACH = 8  # times the largest batch that has run: a memory line is not trusted beyond it
RETREAT = 4


class Verdict(NamedTuple):
    knee: Trial
    best: Trial
    tight: bool  # it leaves less than the margin of memory


def _within(trials: Sequence[Trial], most_bytes: float | None) -> list[Trial]:
    return [trial for trial in trials if trial.rate and (not most_bytes or (trial.memory_bytes or 0) <= most_bytes)]


def verdict_of(trials: Sequence[Trial], room: Room) -> Verdict | None:
    """The knee is the smallest setting that is nearly as fast as the best."""
    if not (allowed := _within(trials, room.ceiling_bytes) or _within(trials, None)):
        return None
    best = max(allowed, key=lambda trial: trial.rate)
    roomy = _within(allowed, room.roomy_bytes)
    for among, shortfall in ((roomy, KNEE), (roomy, MARGIN_COST), (allowed, KNEE)):
        if near := [trial for trial in among if trial.rate >= (1 - shortfall) * best.rate]:
            break
    knee = min(near, key=lambda trial: trial.setting)
    return Verdict(knee, best, knee not in roomy)


def next_setting(space: Space, trials: Sequence[Trial], room: Room) -> Setting | None:
    """The one with the greatest expected gain over those tried. None once no gain is worth a trial."""
    if not trials:
        return space.first
    if not (allowed := _within(trials, room.ceiling_bytes)):
        return _retreat(space, trials)
    belief, wall = Belief(space, _within(trials, None)), MemoryLimit(trials, room)

    def worth(setting: Setting) -> list[float]:
        return [mean - DOUBLING_COST * log2(setting.batch) for mean in belief.means(setting)]

    held = {trial.setting: worth(trial.setting) for trial in allowed}
    lead, to_beat = max(held, key=lambda setting: sum(held[setting])), list(map(max, zip(*held.values())))
    batches, largest = space.batches or (1,), max(trial.setting.batch for trial in allowed)
    batches = batches[: max(bisect(batches, REACH * largest), bisect(batches, largest) + 1)]
    tried, gains = {trial.setting for trial in trials}, {}
    known = {setting.variant for setting in tried}  # a new one is tried at the lead's batch, which keeps effects apart
    for setting in (
        Setting(b, v) for v in space.around(lead.variant) for b in (batches if v in known else [lead.batch])
    ):
        if setting not in tried and (chance := wall.chance(setting)):
            cases = list(map(_expected_gain, worth(setting), belief.doubts(setting, lead), to_beat))
            gains[setting] = chance * sum(cases) / len(cases)
    free = FREE_TRIALS + sum(max(len(choices.values), FREE_TRIALS) for choices in space.others)
    if (most := max(gains.values(), default=0)) < WORTH_A_TRIAL * DEARER ** max(len(trials) - free, 0):
        return None
    good = (setting for setting, gain in gains.items() if gain >= NEARLY_AS_GOOD * most)
    return max(good, key=lambda s: (s.batch == lead.batch, -s.batch // (s.batch & -s.batch), gains[s]))


def _expected_gain(mean: float, deviation: float, to_beat: float) -> float:
    z = (mean - to_beat) / deviation
    return deviation * (z * (1 + erf(z / sqrt(2))) / 2 + exp(-z * z / 2) / sqrt(2 * pi))


def _retreat(space: Space, trials: Sequence[Trial]) -> Setting | None:
    """While nothing has fitted: a smaller batch, and at the smallest, other values."""
    last, tried = trials[-1].setting, {trial.setting for trial in trials}
    if smaller := [batch for batch in space.batches if batch < last.batch]:
        return last._replace(batch=min(smaller, key=lambda batch: abs(log(batch * RETREAT / last.batch))))
    others = (Setting(last.batch, variant) for variant in space.around(trials[0].setting.variant))
    return next((setting for setting in others if setting not in tried), None)
