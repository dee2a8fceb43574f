"""The figures that are followed through a run and tested for a change. One row a figure."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from gputop import units
from gputop.samples import Reading
from gputop.units import MIB

# The share of unchanged pairs that one figure may call changed. Those that a verdict rests on get most of it, and the
# sum stays under 1 - JOINT_LEVEL, so that all intervals hold together.
JOINT_LEVEL, MAIN_RISK, LESSER_RISK = 0.95, 0.015, 0.002


class Metric(NamedTuple):
    name: str
    label: str
    show: Callable[[float | None], str]
    resolution: float = 0  # a smaller difference is rounding, however large a share of the value it is
    risk: float = LESSER_RISK
    field: str = ""  # of a Reading, if that is not its name

    @property
    def read(self) -> Callable[[Reading], float | None]:
        return attrgetter(self.field or self.name)


def _percent(value: float | None) -> str:
    return units.number(value, "%", 1)


UTIL = Metric("util_pct", "Utilization", _percent, 0.5, MAIN_RISK, "mean_util_pct")
POWER = Metric("power_w", "Power", units.watts, 0.5, MAIN_RISK)
MEMORY = Metric("memory_used_bytes", "Memory", units.size, 32 * MIB)
CLOCK = Metric("sm_clock_mhz", "SM clock", lambda mhz: units.number(mhz, " MHz"), 15)
COUNTERS = (  # unlike utilization, these tell work from waiting
    Metric("sm_active_pct", "SM activity", _percent, 1),
    Metric("tensor_pct", "Tensor cores", _percent, 1),
    Metric("dram_pct", "Bandwidth", _percent, 1),
    Metric("memory_bus_pct", "Memory bus", _percent, 1),
)
METRICS = (UTIL, *COUNTERS, CLOCK, MEMORY, POWER)

# These follow from the others, or are seen once a run.
PEAK_MEMORY = Metric("memory_peak_bytes", "Peak memory", units.size, 32 * MIB)
ENERGY_RATE = Metric("energy_j_per_hour", "Energy an hour", units.watt_hours, 1800, MAIN_RISK)
COST_RATE = Metric("usd_per_hour", "Cost an hour", units.dollars)
JOB_TIME = Metric("job_s", "Whole job: time", units.elapsed, 5)
JOB_ENERGY = Metric("job_energy_j", "Whole job: energy", units.watt_hours)
JOB_COST = Metric("job_usd", "Whole job: cost", units.dollars)
