"""The last watts buy the least speed, so a GPU near its power limit does the same work on less energy under a cap."""

from collections.abc import Mapping
from typing import NamedTuple

from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.observation import Observation
from gputop.advisor.session.hardware import is_limit_lowered
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import power_cap_speedup
from gputop.units import percent, watts

RULE = "power-cap"
NEAR_LIMIT_SHARE = 0.8
CAP_SHARES = (0.7, 0.75, 0.8, 0.85, 0.9)  # of the present draw
MIN_LIMIT_W = 100  # a smaller GPU has almost no range in which to set its limit
MAX_SPEED_LOSS = 0.08
MIN_SAVING = 0.05  # of the energy


class PowerCap(NamedTuple):
    """A power limit, with the speed and the energy for the same work as factors of what they are now."""

    limit_w: int
    speedup: Estimate
    energy_factor: Estimate


def power_cap(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Suggest a power limit that saves energy. Only an owner is told: others neither pay for power nor may set one."""
    if observation.billing != "owned" or first_actionable(earlier, "gpu-upgrade"):
        return None
    track, power_w = observation.working[0], observation.mean("power_w")
    limit_w = track.power_limit_w
    if not power_w or not limit_w or is_limit_lowered(track.gpu.health, track.default_limit_w):
        return None
    if limit_w < MIN_LIMIT_W or power_w < NEAR_LIMIT_SHARE * limit_w:
        return None
    cap = _lowest_acceptable_cap(observation, power_w)
    if cap is None or cap.energy_factor.value > 1 - MIN_SAVING:
        return None
    saved, lost = percent(100 - 100 * cap.energy_factor.value), percent(100 - 100 * cap.speedup.value)
    gpus = ",".join(str(working.index) for working in observation.working)
    return Advice(
        RULE,
        "suggestion",
        f"A cap of {watts(cap.limit_w)} saves ~{saved} of the GPU's energy, for ~{lost} of the speed",
        (f"it draws {watts(power_w)} of its {watts(limit_w)}", observation.load_summary),
        "Worth it if energy, heat or noise matters more than time. The limit holds until the driver is reloaded.",
        f"sudo nvidia-smi -i {gpus} -pl {cap.limit_w}",
        confidence="medium",
        suggest={"power_limit_w": cap.limit_w},
        effect={"speedup": cap.speedup, "energy_factor": cap.energy_factor},
    )


def _lowest_acceptable_cap(observation: Observation, power_w: float) -> PowerCap | None:
    """Return the lowest limit, in tens of watts, that costs a job drawing `power_w` little of its speed."""
    for share in CAP_SHARES:
        limit_w = 10 * round(share * power_w / 10)
        speedup = power_cap_speedup(observation.card, observation.workload, limit_w)
        if speedup and speedup.value >= 1 - MAX_SPEED_LOSS:
            return PowerCap(limit_w, speedup, speedup.divided_into(limit_w / power_w))
    return None
