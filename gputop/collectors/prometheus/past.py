"""A past period as a recording. It is fetched a part at a time, and never held."""

import math
from collections.abc import Iterator
from functools import cached_property, partial

from gputop.collectors.prometheus.api import MOST_POINTS, Api, in_parts
from gputop.collectors.prometheus.hosts import Hosts
from gputop.collectors.prometheus.scrapes import SAMPLES_PER_STEP, Scrape, as_scraped, in_steps
from gputop.collectors.prometheus.survey import Survey
from gputop.recording.recording import PartialNote
from gputop.samples import Sample
from gputop.units import duration

READINGS = 150_000  # of one GPU at one time, in all: a week of 64 GPUs in steps of 5 minutes
STEPS_S = (10, 30, 60, 120, 300, 600, 900, 1800, 3600)
SCRAPES_PER_STEP = 1.9  # with fewer, jitter would leave some steps empty


def step_for(found: Survey, wanted_s: float | None, may_skim: bool) -> float | None:
    """Return the step to read in, or None for every scrape. A step is chosen only if the user asked to skim."""
    if wanted_s is None:
        if found.readings <= READINGS or not may_skim:
            return None
        least_s = found.interval_s * max(found.readings / READINGS, SCRAPES_PER_STEP)
        wanted_s = next((step_s for step_s in STEPS_S if step_s >= least_s), STEPS_S[-1])
    return math.ceil(wanted_s) if wanted_s >= SCRAPES_PER_STEP * found.interval_s else None


class Past:
    def __init__(self, api: Api, found: Survey, host: str | None, step_s: float | None, notes: list[str]) -> None:
        self._api, self._found, self._host, self._step_s = api, found, host, step_s
        self.origin, self.notes = found.origin, notes
        self._time_s = found.spans[0][0]
        if self._step_s:
            note = (
                f"Read in steps of {duration(self._step_s)}. Energy and peak memory are exact, and other figures are "
                "means or samples of each step; pauses, throttling and jobs that last only a few steps go unseen. "
                "Without --step and --skim, every scrape is read."
            )
            notes.append(PartialNote(note))

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        hosts = Hosts(self._step_s or self._found.interval_s, self._host, self._api.say, self._found.left_reason)
        for start_s, end_s in self._found.spans:
            for scrapes in self._parts(max(start_s, after_s), end_s):
                hosts.meet(scrapes)
                for sample in hosts.samples(scrapes):
                    self._time_s = sample.time_s
                    if sample.time_s > after_s:
                        yield sample

    def _parts(self, start_s: float, end_s: float) -> Iterator[list[Scrape]]:
        api, found, step_s = self._api, self._found, self._step_s
        each = min(found.at_once, MOST_POINTS // SAMPLES_PER_STEP - 1)
        if step_s is None:
            return in_parts(start_s, end_s, found.interval_s, each, partial(as_scraped, api, found.matchers))
        first_s = max(start_s // step_s, math.ceil(found.period[0] / step_s)) * step_s
        last_s = min(math.ceil(end_s / step_s), found.period[1] // step_s) * step_s
        return in_parts(first_s, last_s, step_s, each, partial(in_steps, api, found.matchers, step_s=step_s))

    def end_s(self) -> float:
        return self._end_s

    @cached_property
    def _end_s(self) -> float:
        start_s, end_s = self._found.spans[-1]
        tail_s = max(end_s - self._found.bucket_s - (self._step_s or 0), start_s)
        return max((scrapes[-1].time_s for scrapes in self._parts(tail_s, end_s) if scrapes), default=end_s)

    def read_share(self) -> float | None:
        start_s, end_s = self._found.spans[0][0], self._found.spans[-1][1]
        return min((self._time_s - start_s) / (end_s - start_s or 1), 1)
