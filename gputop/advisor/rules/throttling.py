"""What the two throttle rules share: whether a clock is held down, for how long, and at what cost."""

from collections.abc import Callable, Sequence
from math import inf, isnan
from typing import NamedTuple

from gputop.advisor.advice import Advice, Severity
from gputop.advisor.observation import Observation
from gputop.advisor.session.hardware import LOADED_PCT
from gputop.advisor.session.history import mean, reach
from gputop.advisor.session.track import GpuTrack
from gputop.estimate.ranges import Estimate
from gputop.median import median
from gputop.units import length, number, percent

# (seconds, readings, share of those under load): held down all the time, or on and off for longer.
WINDOWS = ((18, 4, 0.85), (60, 12, 0.35))
# Speed follows the clock in full when compute-bound, and less when bound by memory. The middle is an assumption.
CLOCK_EXPONENTS = Estimate(0.8, 0.4, 1)
AT_LIMIT_SHARE = 0.93
WARNING_LOSS, NOTABLE_LOSS = 0.1, 0.04

Hindered = Callable[[GpuTrack, int | None, float | None], bool]  # by a reading's mask, and its share of the free clock


class Slowdown(NamedTuple):
    track: GpuTrack
    span_s: float
    share: float
    clock_mhz: float | None
    free_mhz: float | None

    @property
    def regain(self) -> Estimate | None:
        if not self.clock_mhz or not self.free_mhz:
            return None
        return regain(self.free_mhz / self.clock_mhz)

    @property
    def loss(self) -> float | None:
        return self.regain and 1 - 1 / self.regain.value

    @property
    def severity(self) -> Severity:
        if self.loss is None or self.loss >= WARNING_LOSS:
            return "warning"
        return "suggestion" if self.loss >= NOTABLE_LOSS else "info"

    @property
    def cost(self) -> str:
        return "" if self.loss is None else f", losing ~{percent(100 * self.loss)} of the speed"

    @property
    def evidence(self) -> str:
        clocks = f"{number(self.clock_mhz, ' MHz')} instead of {number(self.free_mhz)}, " if self.regain else ""
        span = length(self.span_s, counts_readings=not self.track.is_timed)
        return f"{clocks}held down in {percent(100 * self.share)} of the last {span}"


def at_power_limit(track: GpuTrack) -> bool:
    return (track.last_reading.power_w or 0) >= AT_LIMIT_SHARE * (track.power_peak_w or inf)


def regain(clock_ratio: float) -> Estimate:
    return Estimate(*(max(clock_ratio, 1) ** exponent for exponent in CLOCK_EXPONENTS))


def slowdowns(seen: Observation, hindered: Hindered) -> list[Slowdown]:
    """The worst first."""
    found = filter(None, (_slowdown(track, seen.ranks, hindered) for track in seen.tracks if track.gpu.status == "ok"))
    return sorted(found, key=lambda slowdown: -(slowdown.loss or 0))


def too_early(rule: str, seen: Observation, hindered: Hindered, cause: str) -> Advice | None:
    """For a slowdown that has just begun, so that a check does not end before it is judged."""
    for track in seen.tracks:
        if track.hardware.hindered_at_s < track.read_at_s:
            continue
        now, free_mhz = track.last_reading, _free_clock(track, seen.ranks)
        share = now.sm_clock_mhz / free_mhz if now.sm_clock_mhz and free_mhz else None
        if track.activity.state == "working" and hindered(track, now.throttle_mask, share):
            return Advice(
                rule,
                "info",
                f"GPU {track.index} is slowed by {cause}: seeing whether it lasts",
                waiting=True,
                title_names_gpus=True,
            )
    return None


def _slowdown(track: GpuTrack, ranks: Sequence[GpuTrack], hindered: Hindered) -> Slowdown | None:
    if track.hardware.hindered_at_s == -inf:
        return None
    times, columns = track.history.times, track.history.columns
    for seconds, readings, least_share in WINDOWS:
        first = reach(times, seconds, readings)
        if len(times) - first < readings or times[-1] - times[first] < 0.8 * seconds:
            return None
        if track.hardware.hindered_at_s < times[first]:
            continue
        rows = zip(*(columns[metric][first:] for metric in ("util_pct", "throttle_mask", "sm_clock_mhz")))
        loaded = [(mask, clock) for util_pct, mask, clock in rows if not util_pct < LOADED_PCT]
        free_mhz = _free_clock(track, ranks)
        held = sum(
            hindered(track, None if isnan(mask) else int(mask), clock / free_mhz if free_mhz and clock > 0 else None)
            for mask, clock in loaded
        )
        if held >= max(least_share * len(loaded), readings * least_share, (len(times) - first) / 5):
            clock_mhz = mean([clock for _, clock in loaded])
            return Slowdown(track, times[-1] - times[first], held / len(loaded), clock_mhz, free_mhz)
    return None


def _free_clock(track: GpuTrack, ranks: Sequence[GpuTrack]) -> float | None:
    """Its own from before, or its peers'. The driver's maximum comes last: few cards hold it under load."""
    if own_mhz := track.hardware.free_clock_mhz:
        return own_mhz
    if peers_mhz := [other.hardware.free_clock_mhz for other in ranks if other.hardware.free_clock_mhz]:
        return median(peers_mhz)
    return min(filter(None, (track.gpu.device.max_sm_clock_mhz, track.card and track.card.boost_mhz)), default=None)
