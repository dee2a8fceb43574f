"""A card that is too hot lowers its clock."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.throttling import at_power_limit, slowdowns, too_early
from gputop.advisor.session.hardware import HOT_C
from gputop.advisor.session.track import GpuTrack
from gputop.samples import THERMAL_SLOWDOWN
from gputop.units import gpus_are, number

RULE = "thermal-throttle"
OF_OWN_CLOCK, OF_OTHERS_CLOCK = 0.88, 0.8  # in a log without the driver's reasons, a hot card must be this slow


def thermal_throttle(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    found = slowdowns(seen, _by_heat)
    if not found:
        return too_early(RULE, seen, _by_heat, "heat")
    worst, gpus = found[0], sorted(slowdown.track.index for slowdown in found)
    reading, health = worst.track.last_reading, worst.track.gpu.health
    parts = ("core", reading.temperature_c, " °C"), ("memory", health.memory_temperature_c, " °C")
    heat = ", ".join(
        f"{name} {number(value, unit)}" for name, value, unit in (*parts, ("fan", health.fan_pct, "%")) if value
    )
    return Advice(
        RULE,
        worst.severity,
        f"{gpus_are(gpus)} too hot{worst.cost}",
        tuple(filter(None, (worst.evidence, heat))),
        "Clear its airflow and check its fans. A lower power limit also cools it."
        if seen.billing == "owned"
        else "Move the job off this node, or have its cooling checked.",
        f"nvidia-smi -i {worst.track.index} -q -d TEMPERATURE,PERFORMANCE",
        confidence="medium" if reading.throttle_mask is None else "high",
        effect={"speedup": worst.regain} if worst.regain else {},
        gpus=tuple(gpus),
        title_names_gpus=True,
    )


def _by_heat(track: GpuTrack, mask: int | None, clock_share: float | None) -> bool:
    if mask is not None:
        return bool(mask & THERMAL_SLOWDOWN)
    if clock_share is None or (track.last_reading.temperature_c or 0) < HOT_C or at_power_limit(track):
        return False
    return clock_share <= (OF_OWN_CLOCK if track.hardware.free_clock_mhz else OF_OTHERS_CLOCK)
