"""A GPU that is too hot lowers its clock."""

from collections.abc import Mapping
from math import inf

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.throttling import AT_LIMIT_SHARE, find_slowdowns, just_throttled, slowdown_advice
from gputop.advisor.session.hardware import HOT_C
from gputop.advisor.session.history import known
from gputop.advisor.session.track import GpuTrack
from gputop.advisor.throttle_reasons import ThrottleReasons
from gputop.units import number

RULE = "thermal-throttle"
# Without the driver's reasons, a hot GPU must be down to this share of its own earlier clock, or of another estimate.
SLOW_SHARE_OF_OWN, SLOW_SHARE_OF_ESTIMATED = 0.88, 0.8
RECENT_READINGS = 4  # power and temperature swing with the steps, so one reading of either says little


def thermal_throttle(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Find GPUs whose clock is held down by heat."""
    slowdowns = find_slowdowns(observation, _is_throttled_by_heat)
    if not slowdowns:
        return just_throttled(RULE, observation, _is_throttled_by_heat, "heat")
    if observation.billing == "owned":
        action = "Clear its airflow and check its fans. A lower power limit also cools it."
    else:
        action = "Move the job off this node, or have its cooling checked."
    advice, worst = slowdown_advice(RULE, slowdowns, "too hot", action), slowdowns[0].track
    if cooling := _describe_cooling(worst):
        advice = advice._replace(evidence=(*advice.evidence, cooling))
    return advice._replace(paste=f"nvidia-smi -i {worst.index} -q -d TEMPERATURE,PERFORMANCE")


def _describe_cooling(track: GpuTrack) -> str:
    """Return those of the GPU's temperatures and fan speed that are known, such as "core 88 °C, fan 100%"."""
    figures = (
        ("core", track.last_reading.temperature_c, " °C"),
        ("memory", track.gpu.health.memory_temperature_c, " °C"),
        ("fan", track.gpu.health.fan_pct, "%"),
    )
    return ", ".join(f"{name} {number(value, unit)}" for name, value, unit in figures if value)


def _is_throttled_by_heat(track: GpuTrack, reasons: ThrottleReasons, clock_share: float | None) -> bool:
    """Return whether heat slows the GPU: by the driver's reasons or, without them, if it is hot and slow.

    `clock_share` is its clock as a share of the unthrottled one. If that was only estimated, and not seen on this GPU,
    the clock must be lower still. A GPU at its power limit is slow for that reason instead.
    """
    if reasons.are_reported:
        return reasons.heat
    if clock_share is None or not _stays_hot_below_power_limit(track):
        return False
    return clock_share <= (SLOW_SHARE_OF_OWN if track.hardware.unthrottled_clock_mhz else SLOW_SHARE_OF_ESTIMATED)


def _stays_hot_below_power_limit(track: GpuTrack) -> bool:
    """Return whether the GPU was hot in all of its last few readings, and reached its power limit in none.

    A GPU that heat slows down stays at its temperature limit, and its lower clock keeps it from drawing full power.
    """
    columns = track.history.columns
    temperatures_c, powers_w = (known(columns[metric][-RECENT_READINGS:]) for metric in ("temperature_c", "power_w"))
    reached_limit = max(powers_w, default=0) >= AT_LIMIT_SHARE * (track.power_limit_w or inf)
    return min(temperatures_c, default=0) >= HOT_C and not reached_limit
