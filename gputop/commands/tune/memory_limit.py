"""How likely a setting is to run, from the memory that others took and from those that failed."""

from collections.abc import Sequence
from math import log
from statistics import NormalDist

from gputop.commands.tune.space import Setting
from gputop.commands.tune.trial import Room, Trial

LINE_DOUBT, PEAK_DOUBT = 0.06, 0.01  # of the growth that a line foretells, and of any peak from one run to the next
VARIANT_DOUBT = 0.2  # of the peak where it is another variant's, and twice that of the growth
LINE_BASE = 1.5  # two batches closer than this factor give a poor slope
OTHERS_REACH = 1.5  # times a batch that ran out: another variant, such as a lower precision, may get this far
HOPELESS = 0.05
_NORMAL = NormalDist()


def _bytes_per_sample(points: Sequence[tuple[int, int]], batch: int) -> float | None:
    """Near that batch: the peak is no straight line where the optimizer's step sets it at first."""
    near, *others = sorted(points, key=lambda point: abs(log(point[0] / batch)))
    far = next((point for point in others if abs(log(point[0] / near[0])) >= log(LINE_BASE)), None)
    return far and max((far[1] - near[1]) / (far[0] - near[0]), 0)


class MemoryLimit:
    def __init__(self, trials: Sequence[Trial], room: Room) -> None:
        self._ceiling = room.ceiling_bytes
        self._ran = [trial.setting for trial in trials if trial.rate]
        self._failed = [trial for trial in trials if not trial.rate]
        self._peaks: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        for trial in trials:
            if trial.rate and trial.memory_bytes:
                self._peaks.setdefault(trial.setting.variant, []).append((trial.setting.batch, trial.memory_bytes))

    def memory(self, setting: Setting) -> tuple[float, float] | None:
        """In bytes, and its standard deviation: fixed memory plus so much a sample."""
        batch, variant = setting
        alike = sorted(self._peaks, key=lambda other: (sum(a != b for a, b in zip(other, variant)), other))
        slopes = {other: _bytes_per_sample(self._peaks[other], batch) for other in alike}
        source, slope = next((each for each in slopes.items() if each[1] is not None), (None, None))
        if slope is None:
            return None
        near_batch, near_bytes = min(self._peaks[alike[0]], key=lambda point: abs(point[0] - batch))
        growth = slope * (batch - near_batch)
        doubt = (LINE_DOUBT if source == variant else 2 * VARIANT_DOUBT) * abs(growth)
        doubt += (PEAK_DOUBT if alike[0] == variant else VARIANT_DOUBT) * near_bytes
        return near_bytes + growth, doubt

    def _fits(self, setting: Setting) -> float:
        if not self._ceiling or (memory := self.memory(setting)) is None:
            return 1
        return _NORMAL.cdf((self._ceiling - memory[0]) / memory[1])

    def chance(self, setting: Setting) -> float:
        """Between the largest batch that ran and a failure that the line does not explain, it falls evenly."""
        chance = self._fits(setting)
        for trial in self._failed:
            chance = min(chance, self._despite(trial, setting))
        return chance if chance > HOPELESS else 0

    def _despite(self, failed: Trial, setting: Setting) -> float:
        batch, variant = failed.setting
        ran = [other.batch for other in self._ran if other.variant == variant]
        if failed.outcome in ("crashed", "no-steps"):
            untried = [at for at, i in enumerate(variant) if all(other.variant[at] != i for other in self._ran)]
            if untried:  # a value that the script does not take
                return float(any(setting.variant[at] != variant[at] for at in untried))
            if not ran:  # or a pair of them
                return float(setting.variant != variant)
            if batch < min(ran):  # such as batch normalization of one sample
                return float(setting.batch > batch)
            if batch < max(ran):
                return 1
        if setting.variant != variant and failed.outcome == "out-of-memory":
            if any(other.variant == setting.variant and other.batch >= batch for other in self._ran):
                return 1
            batch = round(batch * OTHERS_REACH)
            ran = [other.batch for other in self._ran]
        below = max((other for other in ran if other < batch), default=batch / 4)
        share = min(max(log(batch / setting.batch) / log(batch / below), 0), 1)
        return float(share > 0) if self._fits(failed.setting) < HOPELESS else share
