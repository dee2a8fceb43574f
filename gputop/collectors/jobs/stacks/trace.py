"""`Trace`, which is what both py-spy and gputop's probe give: a thread's stacks over a few seconds."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from gputop.collectors.jobs.stacks.places import PlaceFinder, Stack
from gputop.samples.stacks import MAX_PLACES, JobStacks, Place


class Trace(NamedTuple):
    """The stacks of one thread over a period, each with the milliseconds for which it held."""

    started_s: float  # in Unix time
    samples: int
    spans: Sequence[tuple[Stack, int]]
    model_ran: bool = False

    @property
    def ended_s(self) -> float:
        return self.started_s + sum(span_ms for _, span_ms in self.spans) / 1000


def records_of(trace: Trace, finder: PlaceFinder, blank: JobStacks) -> Iterator[tuple[float, JobStacks]]:
    """Yield copies of `blank` that hold a trace's places, each with its start time.

    There is only one, unless the trace has more places than fit in a record.
    """
    placed = [(finder.place_of(stack), span_ms) for stack, span_ms in trace.spans if stack and span_ms > 0]
    spans = [(place, sum(span_ms for _, span_ms in run)) for place, run in groupby(placed, key=lambda span: span[0])]
    started_s, total_ms = trace.started_s, sum(span_ms for _, span_ms in spans)
    for part in _parts(spans):
        places, spans_ms = zip(*part)
        indices = {place: index for index, place in enumerate(dict.fromkeys(places))}
        yield (
            started_s,
            blank._replace(
                samples=round(trace.samples * sum(spans_ms) / total_ms),
                places=tuple(indices),
                span_places=tuple(indices[place] for place in places),
                spans_ms=spans_ms,
                model_ran=trace.model_ran,
            ),
        )
        started_s += sum(spans_ms) / 1000


def _parts(spans: Sequence[tuple[Place, int]]) -> Iterator[Sequence[tuple[Place, int]]]:
    """Cut the spans into runs that have at most `MAX_PLACES` different places each."""
    start, places = 0, set()
    for index, (place, _) in enumerate(spans):
        places.add(place)
        if len(places) > MAX_PLACES:
            yield spans[start:index]
            start, places = index, {place}
    if spans:
        yield spans[start:]
