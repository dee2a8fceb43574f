"""The last watts buy the least speed, so a card at its power limit does the same work on less energy under a cap."""

from collections.abc import Mapping

from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.observation import Observation
from gputop.advisor.session.hardware import is_limit_lowered
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import power_cap_speedup
from gputop.units import percent, watts

RULE = "power-cap"
NEAR_LIMIT_SHARE = 0.8
CAPS = (0.7, 0.75, 0.8, 0.85, 0.9)  # of the present draw
MIN_LIMIT_W = 100  # small cards have next to no range to set it in
MAX_SPEED_LOSS = 0.08
MIN_SAVING = 0.05


def power_cap(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Only for an owner: others neither pay for the power nor may set the limit."""
    if seen.billing != "owned" or first_actionable(earlier, "gpu-upgrade"):
        return None
    track, power_w = seen.working[0], seen.mean("power_w")
    limit_w = track.power_peak_w
    if not power_w or not limit_w or limit_w < MIN_LIMIT_W or power_w < NEAR_LIMIT_SHARE * limit_w:
        return None
    if is_limit_lowered(track.gpu.health, track.default_limit_w):
        return None
    for share in CAPS:
        cap_w = 10 * round(share * power_w / 10)
        speed = power_cap_speedup(seen.card, seen.workload, cap_w)
        if speed is None or speed.value < 1 - MAX_SPEED_LOSS:
            continue
        energy = Estimate(*(cap_w / power_w / factor for factor in (speed.value, speed.high, speed.low)))
        if energy.value > 1 - MIN_SAVING:
            break
        return Advice(
            RULE,
            "suggestion",
            f"A cap of {watts(cap_w)} saves ~{percent(100 - 100 * energy.value)} of the GPU's energy, "
            f"for ~{percent(100 - 100 * speed.value)} of the speed",
            (f"it draws {watts(power_w)} of its {watts(limit_w)}", seen.load_seen),
            "Worth it if energy, heat or noise matters more than time. The limit holds until the driver is reloaded.",
            f"sudo nvidia-smi -i {','.join(str(each.index) for each in seen.working)} -pl {cap_w}",
            confidence="medium",
            suggest={"power_limit_w": cap_w},
            effect={"speedup": speed, "energy_factor": energy},
        )
    return None
