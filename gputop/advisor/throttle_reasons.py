"""Why a GPU's clock is held down, by name. Rules ask here, and never test a bit of a reading's `throttle_mask`."""

from functools import lru_cache
from typing import NamedTuple

from gputop.samples import POWER_BRAKE, POWER_CAP, THERMAL_SLOWDOWN


class ThrottleReasons(NamedTuple):
    """The reasons that the driver gives for a low clock. If it reports none at all, every field is False."""

    are_reported: bool = False
    heat: bool = False
    power_brake: bool = False  # the power supply told the GPU to slow down
    power_cap: bool = False  # the GPU is at its power limit, which is normal under load

    @property
    def is_fault(self) -> bool:
        """Whether the GPU is slowed by something that should not happen."""
        return self.heat or self.power_brake


@lru_cache(maxsize=256)
def throttle_reasons(mask: int | None) -> ThrottleReasons:
    """Return the reasons that are set in a reading's `throttle_mask`."""
    if mask is None:
        return ThrottleReasons()
    heat = bool(mask & THERMAL_SLOWDOWN)
    return ThrottleReasons(
        are_reported=True,
        heat=heat,
        power_brake=bool(mask & POWER_BRAKE) and not heat,  # a hardware slowdown for heat sets the brake's bit too
        power_cap=bool(mask & POWER_CAP),
    )
