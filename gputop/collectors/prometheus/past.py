"""Read a past period from Prometheus as a recording. It is fetched in chunks, and never held in memory whole."""

import math
from collections.abc import Iterator
from functools import partial

from gputop.collectors.prometheus.api import MAX_POINTS, PrometheusApi, fetch_in_chunks
from gputop.collectors.prometheus.hosts import HostStreams
from gputop.collectors.prometheus.scrapes import UTIL_SAMPLES_PER_STEP, Scrape, fetch_scrapes, fetch_steps
from gputop.collectors.prometheus.survey import Survey
from gputop.recording.recording import PartialNote
from gputop.samples import Sample
from gputop.units import duration

MAX_SKIM_READINGS = 150_000  # the most that --skim reads, of all GPUs together: a week of 64 GPUs in steps of 5 minutes
SKIM_STEPS_S = (10, 30, 60, 120, 300, 600, 900, 1800, 3600)
MIN_SCRAPES_PER_STEP = 1.9  # with fewer, jitter would leave some steps empty


def step_for(survey: Survey, requested_step_s: float | None, may_skim: bool) -> float | None:
    """Return the step in seconds at which to summarize a period from Prometheus, or None to read every scrape.

    `survey` has the period's scrape interval and its number of readings. Without a requested step, one is chosen only
    if `may_skim` (the flag --skim, which trades detail for speed) and there are too many readings. A step that is too
    short to hold about two scrapes is not used.
    """
    if requested_step_s is None:
        if survey.reading_count <= MAX_SKIM_READINGS or not may_skim:
            return None
        shortest_step_s = survey.interval_s * max(survey.reading_count / MAX_SKIM_READINGS, MIN_SCRAPES_PER_STEP)
        requested_step_s = next((step_s for step_s in SKIM_STEPS_S if step_s >= shortest_step_s), SKIM_STEPS_S[-1])
    return math.ceil(requested_step_s) if requested_step_s >= MIN_SCRAPES_PER_STEP * survey.interval_s else None


class PrometheusRecording:
    """A past period from Prometheus as a Recording: every scrape, or one summary for each step of `step_s`."""

    def __init__(
        self, api: PrometheusApi, survey: Survey, host: str | None, step_s: float | None, notes: list[str]
    ) -> None:
        """`survey` says which parts of the period have GPU metrics. Notes for the user are added to `notes`."""
        self.origin, self.notes = survey.origin, notes
        self._api, self._survey, self._host, self._step_s = api, survey, host, step_s
        self._read_until_s = survey.spans[0].start_s
        self._end_s: float | None = None
        if step_s:
            note = (
                f"Read in steps of {duration(step_s)}. Energy and peak memory are exact, and other figures are "
                "means or samples of each step; pauses, throttling and jobs that last only a few steps go unseen. "
                "Without --step and --skim, every scrape is read."
            )
            notes.append(PartialNote(note))

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        """Fetch and yield the samples of all hosts that are later than `after_s`, in order of time."""
        interval_s = self._step_s or self._survey.interval_s
        hosts = HostStreams(interval_s, self._host, self._api.add_note, self._survey.selects_work)
        for span in self._survey.spans:
            for scrapes in self._fetch_chunks(max(span.start_s, after_s), span.end_s):
                hosts.assign_names(scrapes)
                for sample in hosts.samples(scrapes):
                    self._read_until_s = sample.time_s
                    if sample.time_s > after_s:
                        yield sample

    def _fetch_chunks(self, start_s: float, end_s: float) -> Iterator[list[Scrape]]:
        """Yield the scrapes between two times, or the summaries of the steps, one query's worth at a time."""
        survey, step_s = self._survey, self._step_s
        steps_per_query = min(survey.steps_per_query, MAX_POINTS // UTIL_SAMPLES_PER_STEP - 1)
        if step_s is None:
            fetch = partial(fetch_scrapes, self._api, survey.matchers)
            return fetch_in_chunks(start_s, end_s, survey.interval_s, steps_per_query, fetch)
        # Widen to whole steps, but not beyond the period that the user asked for.
        first_s = max(start_s // step_s, math.ceil(survey.period.start_s / step_s)) * step_s
        last_s = min(math.ceil(end_s / step_s), survey.period.end_s // step_s) * step_s
        fetch = partial(fetch_steps, self._api, survey.matchers, step_s=step_s)
        return fetch_in_chunks(first_s, last_s, step_s, steps_per_query, fetch)

    def end_s(self) -> float:
        """Return the time of the last sample. The first call fetches the end of the period to find it."""
        if self._end_s is None:
            span = self._survey.spans[-1]
            tail_start_s = max(span.end_s - self._survey.bucket_s - (self._step_s or 0), span.start_s)
            chunks = self._fetch_chunks(tail_start_s, span.end_s)
            self._end_s = max((scrapes[-1].time_s for scrapes in chunks if scrapes), default=span.end_s)
        return self._end_s

    def read_share(self) -> float | None:
        """Return the fraction of the period that `samples` has got through."""
        start_s, end_s = self._survey.spans[0].start_s, self._survey.spans[-1].end_s
        return min((self._read_until_s - start_s) / (end_s - start_s or 1), 1)
