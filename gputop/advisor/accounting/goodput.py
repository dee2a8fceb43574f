"""Where the paid GPU time went. Goodput is the share that went to productive phases; docs/report.md defines it."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from math import inf, isnan
from statistics import median_low
from typing import Literal, NamedTuple

from gputop.advisor.observation import SATURATED_PCT
from gputop.advisor.session.activity import IDLE_PCT, MAX_PAUSE_S, MIN_LEVEL_PCT
from gputop.advisor.session.phases import WINDOWS, PhaseName
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import BREAK_INTERVALS, BREAK_MIN_S, SHORT_PHASE_S, GpuTrack

Use = Literal["productive", "gaps", "paused", "stalled", "warming", "idle", "lost", "unknown"]
USES: tuple[Use, ...] = ("productive", "gaps", "paused", "stalled", "warming", "idle", "lost", "unknown")
Doing = PhaseName | Literal["paused"]

# A pause is known once it has ended, and a stable phase takes over what its window covers, so readings are booked late:
# after this many seconds and readings, but before the history drops them.
HINDSIGHT = (MAX_PAUSE_S + SHORT_PHASE_S, 2 * WINDOWS[0][1])
BOOK_EVERY = 400
MOST_UNKNOWN = 0.5  # with more of the time than this unjudged, a goodput would say nothing


class Step(NamedTuple):
    """A stretch of readings in one phase or pause."""

    start_s: float
    end_s: float
    doing: Doing


class TimeByCategory:
    """Of one GPU."""

    def __init__(self, only_shown: bool = False) -> None:
        """With `only_shown`, time counts only for the share of the GPU that the users of -u had."""
        self._only_shown = only_shown
        self.seconds: dict[Use, float] = dict.fromkeys(USES, 0.0)
        self.until_s = -inf

    def book(self, track: GpuTrack, stop: int, starved: Sequence[tuple[float, float]]) -> list[Step]:
        """The readings before `stop` that are not booked yet. Backwards, as an idle phase is recognised late."""
        times, utils, seconds = track.history.times, track.history.columns["util_pct"], self.seconds
        first = max(bisect_right(times, self.until_s), 1)
        if first >= stop:
            return []
        doings, hungry = _doings(track, first, stop), _within(times, first, stop, starved)
        samples = track.history.util_samples
        use: Use = "unknown"
        for at in reversed(range(first, stop)):
            step_s, util_pct, doing = times[at] - times[at - 1], utils[at], doings[at - first]
            if step_s > BREAK_MIN_S and _is_hole(times, at):
                use, doings[at - first] = "unknown", None
                continue
            if self._only_shown:
                step_s *= track.shown_share_at(times[at - 1])
            if doing == "paused" or doing == "stalled":
                use = doing
            elif isnan(util_pct):  # power alone does not tell a steady job from a steady rest
                use = "unknown"
            elif util_pct <= IDLE_PCT and (use == "idle" or doing == "unknown"):
                use = doings[at - first] = "idle"
            elif doing == "unknown":
                use = "unknown"
            elif doing == "warming" and util_pct < SATURATED_PCT:
                use = "warming"
            elif doing == "idle" and util_pct < MIN_LEVEL_PCT:
                use = "idle"
            else:
                use = "productive"
                if at in hungry or min(samples[at]) < MIN_LEVEL_PCT:
                    gaps_s = step_s * (1 - util_pct / 100 if at in hungry else _gap_share(samples[at]))
                    seconds["gaps"] += gaps_s
                    step_s -= gaps_s
            seconds[use] += step_s
        self.until_s = times[stop - 1]
        return list(_steps(times[first - 1 : stop], doings))


def _gap_share(samples_pct: bytes) -> float:
    """A sample that is a mere trickle counts only for the time in which its kernels ran."""
    return sum(1 - pct / 100 for pct in samples_pct if pct < MIN_LEVEL_PCT) / len(samples_pct)


def _is_hole(times: Sequence[float], at: int) -> bool:
    before = [b - a for a, b in pairwise(times[max(at - 10, 0) : at])]
    return bool(before) and times[at] - times[at - 1] > BREAK_INTERVALS * median_low(before)


def _within(times: Sequence[float], first: int, stop: int, spans: Sequence[tuple[float, float]]) -> set[int]:
    ranges = (range(*(bisect_left(times, end_s, first, stop) for end_s in span)) for span in spans)
    return {at for indices in ranges for at in indices}


def _doings(track: GpuTrack, first: int, stop: int) -> list[Doing | None]:
    times = track.history.times
    doings: list[Doing | None] = ["unknown"] * (stop - first)
    end = stop
    for from_s, name in reversed(track.phase_changes):
        start = bisect_left(times, from_s, first, end)
        doings[start - first : end - first] = [name] * (end - start)
        if (end := start) == first:
            break
    pauses = [(start_s, end_s) for start_s, end_s, _ in track.pauses if end_s >= times[first]]
    for at in _within(times, first, stop, pauses):
        doings[at - first] = "paused"
    return doings


def _starved(session: Session, track: GpuTrack) -> list[tuple[float, float]]:
    """Gaps shorter than a reading show only as a lower level, so they count where the advisor found them."""
    spans, changes = [], [from_s for from_s, _ in track.phase_changes]
    for finding in session.findings.all:
        if finding.advice.rule == "input-starved" and finding.advice.actionable and track.index in finding.gpus:
            phase_began_s = changes[max(bisect_right(changes, finding.from_s) - 1, 0)]
            spans.append((phase_began_s, finding.until_s or inf))
    return spans


class Share(NamedTuple):
    gpu_s: float
    usd: float | None  # of the GPUs that have a price


class Totals(NamedTuple):
    """Of one GPU or of several. `partial` names the sums that lack some of the GPUs."""

    uses: dict[Use, Share]
    energy_j: float | None
    estimated: frozenset[str]  # of "time", "cost" and "energy"
    partial: frozenset[str]
    is_timed: bool = True  # or else the interval is unknown, and `uses` says nothing

    @property
    def gpu_s(self) -> float:
        return sum(share.gpu_s for share in self.uses.values())

    @property
    def usd(self) -> float | None:
        return _sum([share.usd for share in self.uses.values()])

    def pct(self, use: Use) -> float | None:
        return 100 * self.uses[use].gpu_s / self.gpu_s if self.gpu_s else None

    @property
    def goodput_pct(self) -> float | None:
        """The least that it can be: time that was not judged may have been productive too."""
        return self.pct("productive") if self.uses["unknown"].gpu_s <= MOST_UNKNOWN * self.gpu_s else None


class Ledger:
    """Give it the session after each sample. Without that, it can judge only what the history still has in full."""

    def __init__(self, on_step: Callable[[int, Step], None] | None = None) -> None:
        self._books: dict[GpuTrack, TimeByCategory] = {}
        self._on_step = on_step

    def add(self, session: Session) -> None:
        if session.samples % BOOK_EVERY == 0:
            for track in session.tracks:
                times = track.history.times
                certain = min(bisect_left(times, session.time_s - HINDSIGHT[0]), len(times) - HINDSIGHT[1])
                soon_dropped = len(times) - track.history.readings_kept + 2 * BOOK_EVERY
                self._book(session, track, min(max(certain, soon_dropped), len(times)))

    def _book(self, session: Session, track: GpuTrack, stop: int) -> None:
        if track not in self._books:
            self._books[track] = TimeByCategory(only_shown=bool(session.users))
        steps = self._books[track].book(track, stop, _starved(session, track))
        if self._on_step:
            for step in steps:
                self._on_step(track.index, step)

    def totals(self, session: Session, tracks: Sequence[GpuTrack]) -> Totals:
        """For the end of the session: it books what is left. With -u, the totals are those users' own."""
        seconds = {track: self._closed(session, track) for track in tracks}
        energy_j = _sum([t.shown_energy_j if session.users and t.energy_j else t.energy_j for t in tracks])
        if session.origin.interval_unknown:
            return Totals(dict.fromkeys(USES, Share(0, None)), energy_j, frozenset(), frozenset(), is_timed=False)
        is_paid = session.billing == "rented"
        rates = {track: track.price.usd_per_hour / 3600 for track in tracks if track.price and is_paid}
        uses = {
            use: Share(sum(seconds[t][use] for t in tracks), _sum([seconds[t][use] * rates[t] for t in rates]))
            for use in USES
        }
        assumed = session.origin.clock_assumed
        estimated = {
            "time": assumed,
            "cost": assumed or any(track.price.is_list_price for track in tracks if track.price),
            "energy": any(track.energy_estimated for track in tracks),
        }
        partial = {
            "cost": is_paid and len(rates) < len(tracks),
            "energy": any(track.energy_j is None for track in tracks),
        }
        return Totals(uses, energy_j, _those_that_hold(estimated), _those_that_hold(partial))

    def _closed(self, session: Session, track: GpuTrack) -> dict[Use, float]:
        self._book(session, track, len(track.history.times))
        seconds = dict(self._books[track].seconds)
        watched_s = track.shown_s if session.users else track.watched_s
        seconds["unknown"] += max(round(watched_s - sum(seconds.values()), 3), 0)
        # It is still paid for, for as long as the other GPUs show that gputop ran.
        if track.gpu.status != "ok" and session.host.status == "ok":
            others_s = [other.watched_s - track.watched_s for other in session.tracks if other.gpu.status == "ok"]
            seconds["lost"] = max(min(session.time_s - track.read_at_s, max(others_s, default=inf)), 0)
            seconds["lost"] *= track.shown_share_at(session.time_s) if session.users else 1
        return seconds


def _those_that_hold(conditions: dict[str, bool]) -> frozenset[str]:
    return frozenset(name for name, holds in conditions.items() if holds)


def _steps(times: Sequence[float], doings: Sequence[Doing | None]) -> Iterator[Step]:
    """`times` begins with the reading before the first."""
    at = 0
    for doing, alike in groupby(doings):
        start, at = at, at + len(list(alike))
        if doing:
            yield Step(times[start], times[at], doing)


def _sum(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
