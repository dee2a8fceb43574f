"""A power brake, a lowered power limit, or a clock that is pinned low. Running at the default limit is normal."""

from collections.abc import Iterator, Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.throttling import Slowdown, at_power_limit, find_slowdowns, just_throttled, slowdown_advice
from gputop.advisor.session.hardware import CAPPED_CLOCK_SHARE, STUCK_CLOCK_SHARE, is_limit_lowered
from gputop.advisor.session.track import GpuTrack
from gputop.advisor.throttle_reasons import ThrottleReasons
from gputop.units import number, watts

RULE = "power-throttle"
PINNED_WITHIN_S, PINNED_WITHIN_READINGS = 10, 3  # of the last reading, since a step may have a gap

_PINNED = {  # by what pins the clock: the words after "GPU 2 is", and the action
    "power-cap": (
        "pinned at a low clock by its power cap",
        "The cap acts although the load does not call for it. Check the power supply and its cables, or a laptop's "
        "charger. Then reset the GPU or power the machine off and on, or move the job.",
    ),
    "idle-state": (
        "stuck in an idle state under load",
        "Stop any tool that sets its power state. Then reset the GPU or reload the driver, or move the job.",
    ),
    "unknown": (
        "stuck at a low clock",
        "Look for a power brake, or for clocks that someone has locked: `nvidia-smi -rgc` unlocks them.",
    ),
}


def power_throttle(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Find GPUs whose clock is held down by a power brake, a power cap or an idle state, or for no stated reason."""
    if slowdowns := find_slowdowns(observation, _is_braked):
        action = "The power supply or a cable cannot keep up. Move the job off this node, and have it checked."
        return slowdown_advice(RULE, slowdowns, "slowed by a hardware brake", action)
    if slowdowns := find_slowdowns(observation, _is_pinned):
        return _pinned_advice(observation, slowdowns, slowdowns[0].track.hardware.pinned_by or "unknown")
    if slowdowns := find_slowdowns(observation, _is_at_lowered_limit):
        return _lowered_limit_advice(observation, slowdowns)
    if "thermal-throttle" not in earlier and (slowdowns := find_slowdowns(observation, _is_slow_without_reason)):
        return _pinned_advice(observation, slowdowns, "unknown")
    return (
        just_throttled(RULE, observation, _is_braked, "a brake")
        or just_throttled(RULE, observation, _is_pinned, "a low clock")
        or just_throttled(RULE, observation, _is_at_lowered_limit, "its power limit")
    )


def _pinned_advice(observation: Observation, slowdowns: list[Slowdown], cause: str) -> Advice:
    """Return the advice for a clock that stays far too low under load. `cause` is a key of `_PINNED`."""
    advice, track = slowdown_advice(RULE, slowdowns, *_PINNED[cause]), slowdowns[0].track
    state = ", ".join(_describe_state(observation, track))
    return advice._replace(
        evidence=(*advice.evidence, state) if state else advice.evidence,
        paste=f"nvidia-smi -i {track.index} -q -d PERFORMANCE,CLOCK,POWER",
        confidence="medium" if cause == "unknown" else advice.confidence,
    )


def _describe_state(observation: Observation, track: GpuTrack) -> Iterator[str]:
    """Yield those of the GPU's power state, draw and highest clock that are known, and the clock of its peers."""
    device, power_w, limit_w = track.gpu.device, track.last_reading.power_w, track.power_limit_w
    if track.gpu.health.pstate is not None:
        yield f"in P{track.gpu.health.pstate}"
    if power_w and limit_w and power_w <= limit_w:
        yield f"drawing {number(power_w)} of {watts(limit_w)}"
    peers = (other for other in observation.surroundings.tracks if other.gpu.device.name == device.name)
    peers_mhz = (other.hardware.unthrottled_clock_mhz or 0 for other in peers if other is not track)
    if peer_mhz := max(peers_mhz, default=0):
        yield f"its peers run at {number(peer_mhz, ' MHz')}"
    elif device.max_sm_clock_mhz:
        yield f"its highest clock is {number(device.max_sm_clock_mhz, ' MHz')}"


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


def _is_pinned(track: GpuTrack, reasons: ThrottleReasons, clock_share: float | None) -> bool:
    """Return whether this reading's clock is low, on a GPU whose latest readings show its clock to be pinned."""
    within_s = max(PINNED_WITHIN_S, PINNED_WITHIN_READINGS * track.history.interval_s)
    if track.hardware.pinned_at_s < track.read_at_s - within_s or reasons.is_fault:
        return False
    return clock_share is not None and clock_share <= CAPPED_CLOCK_SHARE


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
