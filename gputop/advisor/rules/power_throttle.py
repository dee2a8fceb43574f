"""A power brake, or a limit set under the card's default. Sitting at the default limit is normal."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.throttling import Slowdown, at_power_limit, slowdowns, too_early
from gputop.advisor.session.hardware import STUCK_CLOCK_SHARE, is_limit_lowered
from gputop.advisor.session.track import GpuTrack
from gputop.samples import FAULT_SLOWDOWN, POWER_BRAKE, POWER_CAP, THERMAL_SLOWDOWN
from gputop.units import gpus_are, watts

RULE = "power-throttle"


def power_throttle(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if found := slowdowns(seen, _by_brake):
        action = "The power supply or a cable cannot keep up. Move the job off this node, and have it checked."
        return _advice(found, "slowed by a hardware brake", action)
    if found := slowdowns(seen, _by_lowered_limit):
        return _lowered_limit(seen, found)
    if "thermal-throttle" not in earlier and (found := slowdowns(seen, _without_reason)):
        advice = _advice(
            found, "stuck at a low clock", "Look for a power brake, or for clocks that someone has locked."
        )
        return advice._replace(paste=f"nvidia-smi -i {advice.gpus[0]} -q -d PERFORMANCE,CLOCK", confidence="medium")
    return too_early(RULE, seen, _by_brake, "a brake") or too_early(RULE, seen, _by_lowered_limit, "its power limit")


def _advice(found: list[Slowdown], state: str, action: str) -> Advice:
    worst, gpus = found[0], sorted(slowdown.track.index for slowdown in found)
    return Advice(
        RULE,
        worst.severity,
        f"{gpus_are(gpus)} {state}{worst.cost}",
        (worst.evidence,),
        action,
        confidence="medium" if worst.track.last_reading.throttle_mask is None else "high",
        effect={"speedup": worst.regain} if worst.regain else {},
        gpus=tuple(gpus),
        title_names_gpus=True,
    )


def _lowered_limit(seen: Observation, found: list[Slowdown]) -> Advice:
    track = found[0].track
    limit_w, default_w = track.gpu.health.power_limit_w, track.default_limit_w
    action = "If the limit is not meant, raise it." if seen.billing == "owned" else "Ask the host to raise it, or move."
    advice = _advice(found, f"capped at {watts(limit_w)} of {watts(default_w)}", action)
    # An owner who capped the card, perhaps on the advice of power-cap, has traded that speed for energy.
    chosen = seen.billing == "owned" and advice.severity == "suggestion"
    return advice._replace(
        cause="lowered-limit",
        severity="info" if chosen else advice.severity,
        paste=f"sudo nvidia-smi -i {','.join(map(str, advice.gpus))} -pl {default_w:.0f}",
    )


def _by_brake(track: GpuTrack, mask: int | None, clock_share: float | None) -> bool:
    """A hardware slowdown for heat sets the same bit, beside its own."""
    return mask is not None and bool(mask & POWER_BRAKE) and not mask & THERMAL_SLOWDOWN


def _by_lowered_limit(track: GpuTrack, mask: int | None, clock_share: float | None) -> bool:
    if not is_limit_lowered(track.gpu.health, track.default_limit_w):
        return False
    if mask is not None:
        return bool(mask & POWER_CAP)
    return at_power_limit(track)


def _without_reason(track: GpuTrack, mask: int | None, clock_share: float | None) -> bool:
    fell = bool(track.hardware.free_clock_mhz and clock_share and clock_share <= STUCK_CLOCK_SHARE)
    return fell and not (mask or 0) & (POWER_CAP | FAULT_SLOWDOWN) and not at_power_limit(track)
