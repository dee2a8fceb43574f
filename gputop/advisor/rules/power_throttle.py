"""A power brake, or a power limit set below the GPU's default. Running at the default limit is normal."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.throttling import Slowdown, at_power_limit, find_slowdowns, just_throttled, slowdown_advice
from gputop.advisor.session.hardware import STUCK_CLOCK_SHARE, is_limit_lowered
from gputop.advisor.session.track import GpuTrack
from gputop.advisor.throttle_reasons import ThrottleReasons
from gputop.units import watts

RULE = "power-throttle"


def power_throttle(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Find GPUs whose clock is held down by a power brake, by a lowered power limit, or for no stated reason."""
    if slowdowns := find_slowdowns(observation, _is_braked):
        action = "The power supply or a cable cannot keep up. Move the job off this node, and have it checked."
        return slowdown_advice(RULE, slowdowns, "slowed by a hardware brake", action)
    if slowdowns := find_slowdowns(observation, _is_at_lowered_limit):
        return _lowered_limit_advice(observation, slowdowns)
    if "thermal-throttle" not in earlier and (slowdowns := find_slowdowns(observation, _is_slow_without_reason)):
        action = "Look for a power brake, or for clocks that someone has locked."
        advice = slowdown_advice(RULE, slowdowns, "stuck at a low clock", action)
        return advice._replace(paste=f"nvidia-smi -i {advice.gpus[0]} -q -d PERFORMANCE,CLOCK", confidence="medium")
    just_braked = just_throttled(RULE, observation, _is_braked, "a brake")
    return just_braked or just_throttled(RULE, observation, _is_at_lowered_limit, "its power limit")


def _lowered_limit_advice(observation: Observation, slowdowns: list[Slowdown]) -> Advice:
    """Return the advice to raise the power limit back to its default."""
    track, is_owner = slowdowns[0].track, observation.billing == "owned"
    limit_w, default_w = track.gpu.health.power_limit_w, track.default_limit_w
    action = "If the limit is not intended, raise it." if is_owner else "Ask the host to raise it, or move."
    advice = slowdown_advice(RULE, slowdowns, f"capped at {watts(limit_w)} of {watts(default_w)}", action)
    # An owner who capped the GPU, perhaps on the advice of power-cap, has chosen to trade a little speed for energy.
    is_deliberate = is_owner and advice.severity == "suggestion"
    return advice._replace(
        severity="info" if is_deliberate else advice.severity,
        paste=f"sudo nvidia-smi -i {','.join(map(str, advice.gpus))} -pl {default_w:.0f}",
        cause="lowered-limit",
    )


def _is_braked(track: GpuTrack, reasons: ThrottleReasons, clock_share: float | None) -> bool:
    """Return whether the driver reports a hardware power brake. The signature is that of `IsThrottled`."""
    return reasons.power_brake


def _is_at_lowered_limit(track: GpuTrack, reasons: ThrottleReasons, clock_share: float | None) -> bool:
    """Return whether the GPU's power limit is below its default, and is what holds this reading down."""
    if not is_limit_lowered(track.gpu.health, track.default_limit_w):
        return False
    return reasons.power_cap if reasons.are_reported else at_power_limit(track)


def _is_slow_without_reason(track: GpuTrack, reasons: ThrottleReasons, clock_share: float | None) -> bool:
    """Return whether the clock is far below normal, and neither heat nor power explains it.

    `clock_share` is the clock as a share of the unthrottled one, which here must have been seen on this very GPU.
    """
    if not track.hardware.unthrottled_clock_mhz or not clock_share or clock_share > STUCK_CLOCK_SHARE:
        return False
    return not (reasons.is_fault or reasons.power_cap or at_power_limit(track))
