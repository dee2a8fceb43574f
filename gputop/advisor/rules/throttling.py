"""What the two throttle rules share: whether a GPU's clock is held down, for how long, and at what cost."""

from collections.abc import Callable, Sequence
from math import inf, isnan
from statistics import median
from typing import NamedTuple

from gputop.advisor.advice import Advice, Confidence, Severity
from gputop.advisor.observation import Observation
from gputop.advisor.session.hardware import LOADED_PCT
from gputop.advisor.session.history import mean, window_start
from gputop.advisor.session.track import GpuTrack
from gputop.advisor.throttle_reasons import ThrottleReasons, throttle_reasons
from gputop.estimate.ranges import Estimate
from gputop.units import gpus_are, length, number, percent


class ThrottleWindow(NamedTuple):
    """A recent period, and the share of its readings under load that must be throttled for a finding."""

    seconds: float
    readings: int
    least_share: float


WINDOWS = (ThrottleWindow(18, 4, 0.85), ThrottleWindow(60, 12, 0.35))  # nearly always, or on and off for longer
COVERED_SHARE = 0.8  # of a window's seconds, which the readings must span
# Speed goes with the clock to this power: 1 if bound by compute, and less if by memory. The middle is an assumption.
CLOCK_EXPONENTS = Estimate(0.8, 0.4, 1)
AT_LIMIT_SHARE = 0.93  # of the power limit
WARNING_LOSS, NOTABLE_LOSS = 0.1, 0.04  # of the speed

# Says whether one reading was throttled by some cause. It takes the GPU, the driver's reasons, and the reading's clock
# as a share of the unthrottled clock, if that is known.
IsThrottled = Callable[[GpuTrack, ThrottleReasons, float | None], bool]


class Slowdown(NamedTuple):
    """A GPU that has been throttled for `share` of its readings under load in the last `span_s`."""

    track: GpuTrack
    span_s: float
    share: float
    clock_mhz: float | None
    unthrottled_mhz: float | None

    @property
    def speedup(self) -> Estimate | None:
        """How much faster the GPU would be at its unthrottled clock."""
        if not self.clock_mhz or not self.unthrottled_mhz:
            return None
        return speedup_at_clock(self.unthrottled_mhz / self.clock_mhz)

    @property
    def loss(self) -> float | None:
        """The share of its speed that the GPU loses."""
        return 1 - 1 / self.speedup.value if self.speedup else None

    @property
    def severity(self) -> Severity:
        if self.loss is None or self.loss >= WARNING_LOSS:
            return "warning"
        return "suggestion" if self.loss >= NOTABLE_LOSS else "info"

    @property
    def evidence(self) -> str:
        span = length(self.span_s, counts_readings=not self.track.is_timed)
        how_often = f"throttled in {percent(100 * self.share)} of the last {span}"
        if not self.speedup:
            return how_often
        return f"{number(self.clock_mhz, ' MHz')} instead of {number(self.unthrottled_mhz)}, {how_often}"


def at_power_limit(track: GpuTrack) -> bool:
    """Return whether the GPU's last reading drew about as much power as its limit allows."""
    return (track.last_reading.power_w or 0) >= AT_LIMIT_SHARE * (track.power_limit_w or inf)


def speedup_at_clock(clock_ratio: float) -> Estimate:
    """Return how much faster a GPU works if its clock rises by this factor."""
    return Estimate(*(max(clock_ratio, 1) ** exponent for exponent in CLOCK_EXPONENTS))


def find_slowdowns(observation: Observation, is_throttled: IsThrottled) -> list[Slowdown]:
    """Return a slowdown for each GPU that has lately been throttled by one cause, the largest loss first."""
    readable = (track for track in observation.tracks if track.gpu.status == "ok")
    slowdowns = filter(None, (_find_slowdown(track, observation.ranks, is_throttled) for track in readable))
    return sorted(slowdowns, key=lambda slowdown: -(slowdown.loss or 0))


def slowdown_advice(rule: str, slowdowns: Sequence[Slowdown], state: str, action: str) -> Advice:
    """Return advice with the figures of the first slowdown. In its title, `state` follows "GPU 2 is"."""
    worst, gpus = slowdowns[0], sorted(slowdown.track.index for slowdown in slowdowns)
    loss = "" if worst.loss is None else f", losing ~{percent(100 * worst.loss)} of the speed"
    confidence: Confidence = (
        "high" if throttle_reasons(worst.track.last_reading.throttle_mask).are_reported else "medium"
    )
    return Advice(
        rule,
        worst.severity,
        f"{gpus_are(gpus)} {state}{loss}",
        (worst.evidence,),
        action,
        confidence=confidence,
        effect={"speedup": worst.speedup} if worst.speedup else {},
        gpus=tuple(gpus),
        title_names_gpus=True,
    )


def just_throttled(rule: str, observation: Observation, is_throttled: IsThrottled, cause: str) -> Advice | None:
    """Return a remark if a working GPU is throttled in its last reading, too briefly so far to be reported.

    The remark is marked as `waiting`, so that a check such as --fail-on does not pass before the rule has decided.
    """
    for track in observation.tracks:
        if track.hardware.throttled_at_s < track.read_at_s or track.activity.state != "working":
            continue
        reading, unthrottled_mhz = track.last_reading, _unthrottled_clock(track, observation.ranks)
        clock_share = reading.sm_clock_mhz / unthrottled_mhz if reading.sm_clock_mhz and unthrottled_mhz else None
        if is_throttled(track, throttle_reasons(reading.throttle_mask), clock_share):
            title = f"GPU {track.index} is slowed by {cause}: seeing whether it lasts"
            return Advice(rule, "info", title, waiting=True, title_names_gpus=True)
    return None


def _find_slowdown(track: GpuTrack, ranks: Sequence[GpuTrack], is_throttled: IsThrottled) -> Slowdown | None:
    """Return a GPU's slowdown in the first of the `WINDOWS` that has enough throttled readings, or None."""
    if track.hardware.throttled_at_s == -inf:  # it has never shown a sign of throttling
        return None
    times = track.history.times
    for window in WINDOWS:
        first = window_start(times, window.seconds, window.readings)
        reading_count, span_s = len(times) - first, times[-1] - times[first]
        if reading_count < window.readings or span_s < COVERED_SHARE * window.seconds:
            return None
        if track.hardware.throttled_at_s < times[first]:
            continue
        loaded, unthrottled_mhz = _readings_under_load(track, first), _unthrottled_clock(track, ranks)
        throttled_count = sum(
            is_throttled(track, reasons, clock_mhz / unthrottled_mhz if unthrottled_mhz and clock_mhz > 0 else None)
            for reasons, clock_mhz in loaded
        )
        # A GPU that is mostly idle has few readings under load, so a fifth of all readings must be throttled too.
        if throttled_count >= max(window.least_share * max(len(loaded), window.readings), reading_count / 5):
            mean_mhz = mean([clock_mhz for _, clock_mhz in loaded])
            return Slowdown(track, span_s, throttled_count / len(loaded), mean_mhz, unthrottled_mhz)
    return None


def _readings_under_load(track: GpuTrack, first: int) -> list[tuple[ThrottleReasons, float]]:
    """Return the throttle reasons and the clock of each reading from index `first` on, but for those at low load."""
    columns = track.history.columns  # an unknown value is NaN there
    rows = zip(columns["util_pct"][first:], columns["throttle_mask"][first:], columns["sm_clock_mhz"][first:])
    return [
        (throttle_reasons(None if isnan(mask) else int(mask)), clock_mhz)
        for util_pct, mask, clock_mhz in rows
        if isnan(util_pct) or util_pct >= LOADED_PCT
    ]


def _unthrottled_clock(track: GpuTrack, ranks: Sequence[GpuTrack]) -> float | None:
    """Return the clock that a GPU would run at: its own from before, or else its peers', or else its rated one.

    The rated clock comes last, because few GPUs hold it under load.
    """
    if own_mhz := track.hardware.unthrottled_clock_mhz:
        return own_mhz
    if peers_mhz := [other.hardware.unthrottled_clock_mhz for other in ranks if other.hardware.unthrottled_clock_mhz]:
        return median(peers_mhz)
    rated_mhz = (track.gpu.device.max_sm_clock_mhz, track.card.boost_mhz if track.card else None)
    return min(filter(None, rated_mhz), default=None)
