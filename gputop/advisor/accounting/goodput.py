"""Where one host's paid GPU time went. Goodput is the productive share, as docs/reference/report.md defines it."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import NamedTuple

from gputop.advisor.accounting.billing import cost_usd, hourly_price
from gputop.advisor.accounting.categories import CATEGORIES, Category, PhaseStretch
from gputop.advisor.accounting.ledger import GpuLedger
from gputop.advisor.session.activity import MAX_PAUSE_S
from gputop.advisor.session.phases import WINDOWS
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import SHORT_PHASE_S, GpuTrack

# A pause is known once it has ended, and a stable phase takes over what its window covers, so readings are booked late:
# after this many seconds and readings, but before the history drops them.
BOOK_AFTER_S = MAX_PAUSE_S + SHORT_PHASE_S
BOOK_AFTER_READINGS = 2 * WINDOWS[0].readings
BOOK_EVERY_SAMPLES = 400
MAX_UNKNOWN_SHARE = 0.5  # with more of the time than this unjudged, a goodput would say nothing


class CategoryTotal(NamedTuple):
    """The GPU time in one category, and its cost."""

    gpu_s: float
    usd: float | None  # of the GPUs that have a price


class Totals(NamedTuple):
    """The time, cost and energy of one GPU or of several."""

    uses: dict[Category, CategoryTotal]
    energy_j: float | None
    estimated: frozenset[str]  # which of "time", "cost" and "energy" are estimates
    partial: frozenset[str]  # which of "cost" and "energy" lack some of the GPUs
    is_timed: bool = True  # or else the interval is unknown, and `uses` says nothing

    @property
    def gpu_s(self) -> float:
        return sum(category.gpu_s for category in self.uses.values())

    @property
    def usd(self) -> float | None:
        return _sum_known(category.usd for category in self.uses.values())

    def pct(self, use: Category) -> float | None:
        """Return that category's percentage of the GPU time, or None if there is no time."""
        return 100 * self.uses[use].gpu_s / self.gpu_s if self.gpu_s else None

    @property
    def goodput_pct(self) -> float | None:
        """The percentage of the GPU time that was productive, or None if most of it is of unknown category.

        If some of it is unknown, the result is a lower bound.
        """
        return self.pct("productive") if self.uses["unknown"].gpu_s <= MAX_UNKNOWN_SHARE * self.gpu_s else None


class HostLedger:
    """Keeps a ledger for each GPU of one host, and sums them up for a report.

    Call `add` after each sample. Without that, `totals` can judge only the readings that the history still has.
    """

    def __init__(self, on_step: Callable[[int, PhaseStretch], None] | None = None) -> None:
        """`on_step` is called with a GPU's index and each period that it spent in one phase, once that is final."""
        self._ledgers: dict[GpuTrack, GpuLedger] = {}
        self._on_step = on_step

    def add(self, session: Session) -> None:
        """Every few hundred samples, add each GPU's older readings to its totals of time by category.

        The newest are left out, since a pause or a phase may still be recognised in them. But none is left for so long
        that the history could drop it before the next call.
        """
        if session.samples % BOOK_EVERY_SAMPLES:
            return
        for track in session.tracks:
            times = track.history.times
            not_final = max(len(times) - bisect_left(times, session.time_s - BOOK_AFTER_S), BOOK_AFTER_READINGS)
            safe_in_history = max(track.history.readings_kept - 2 * BOOK_EVERY_SAMPLES, 0)
            self._book(session, track, keep=min(not_final, safe_in_history))

    def _book(self, session: Session, track: GpuTrack, keep: int) -> None:
        """Add the GPU's readings, except the newest `keep`, to its totals of time by category."""
        if track not in self._ledgers:
            self._ledgers[track] = GpuLedger(track, only_shown=bool(session.users))
        findings = [
            finding for finding in session.findings.all if finding.advice.actionable and track.index in finding.gpus
        ]
        booking = self._ledgers[track].book(findings, keep)
        if self._on_step:
            for stretch in booking.stretches:
                self._on_step(track.index, stretch)

    def totals(self, session: Session, tracks: Sequence[GpuTrack]) -> Totals:
        """Return the time by category, the cost and the energy of those GPUs, at the end of the session.

        With -u, only those users' share counts.
        """
        seconds = {track: self._final_seconds(session, track) for track in tracks}
        energy_j = _sum_known(_energy_j(session, track) for track in tracks)
        if session.origin.interval_unknown:
            no_time = dict.fromkeys(CATEGORIES, CategoryTotal(0, None))
            return Totals(no_time, energy_j, frozenset(), frozenset(), is_timed=False)
        # Prices are applied only now: a Slurm job may have shown, late in the session, that the host is not rented.
        billing = session.billing
        prices = {track: price for track in tracks if (price := hourly_price(track, billing)) is not None}
        by_category = {}
        for category in CATEGORIES:
            usd = _sum_known(cost_usd(seconds[track][category], price) for track, price in prices.items())
            by_category[category] = CategoryTotal(sum(seconds[track][category] for track in tracks), usd)
        return Totals(by_category, energy_j, _estimated_figures(session, tracks), _partial_figures(billing, tracks))

    def _final_seconds(self, session: Session, track: GpuTrack) -> dict[Category, float]:
        """Add the GPU's remaining readings to its totals, and return its seconds by category for the session."""
        self._book(session, track, keep=0)
        booked = self._ledgers[track].booked
        seconds = {category: booked.seconds_in(category) for category in CATEGORIES}
        watched_s = track.shown_s if session.users else track.watched_s
        seconds["unknown"] += max(round(watched_s - booked.gpu_s, 3), 0)  # readings dropped before they were counted
        seconds["lost"] = _lost_s(session, track)
        return seconds


def _lost_s(session: Session, track: GpuTrack) -> float:
    """Return the seconds since a GPU stopped answering while its host still does, or 0 if it answers.

    That is capped by how much longer the other GPUs were watched, to leave out time in which gputop was not running.
    With -u, only those users' share counts.
    """
    if track.gpu.status == "ok" or session.host.status != "ok":
        return 0.0
    others_watched_longer_s = [
        other.watched_s - track.watched_s for other in session.tracks if other.gpu.status == "ok"
    ]
    lost_s = max(min(session.time_s - track.read_at_s, max(others_watched_longer_s, default=inf)), 0)
    return lost_s * track.shown_share_at(session.time_s) if session.users else lost_s


def _energy_j(session: Session, track: GpuTrack) -> float | None:
    """Return the GPU's energy or, with -u, those users' share of it."""
    return track.shown_energy_j if session.users and track.energy_j else track.energy_j


def _estimated_figures(session: Session, tracks: Sequence[GpuTrack]) -> frozenset[str]:
    """Return which of "time", "cost" and "energy" are estimates for those GPUs."""
    figures = set()
    if session.origin.clock_assumed:
        figures |= {"time", "cost"}
    if any(track.price and track.price.is_list_price for track in tracks):
        figures.add("cost")
    if any(track.energy_estimated for track in tracks):
        figures.add("energy")
    return frozenset(figures)


def _partial_figures(billing: str, tracks: Sequence[GpuTrack]) -> frozenset[str]:
    """Return which of "cost" and "energy" are unknown for some of those GPUs."""
    figures = set()
    if billing == "rented" and not all(track.price for track in tracks):
        figures.add("cost")
    if any(track.energy_j is None for track in tracks):
        figures.add("energy")
    return frozenset(figures)


def _sum_known(values: Iterable[float | None]) -> float | None:
    """Return the sum of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None
