"""The figures that are followed through a run and tested for a change. One row a figure."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from gputop import units
from gputop.samples import Reading
from gputop.units import MIB, small_dollars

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
    phrase: str = ""  # its name in a sentence, if that is not its label

    @property
    def read(self) -> Callable[[Reading], float | None]:
        return attrgetter(self.field or self.name)


def _percent(value: float | None) -> str:
    return units.number(value, "%", 1)


def _energy(energy_j: float | None) -> str:
    return f"{units.three_digits(energy_j)} J" if energy_j and energy_j < 3600 else units.watt_hours(energy_j)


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


class Unit(NamedTuple):
    """What a job's work is counted in."""

    name: str
    rate: Metric
    cost: Metric
    energy: Metric


def _unit(name: str) -> Unit:
    million = f"a million {name}"
    return Unit(
        name,
        Metric(f"{name}_per_s", f"{name.title()} a second", units.large, 0, MAIN_RISK, phrase=f"{name} a second"),
        Metric(f"usd_per_million_{name}", f"Cost, 1M {name}", small_dollars, phrase=f"the cost of {million}"),
        Metric(f"energy_j_per_million_{name}", f"Energy, 1M {name}", _energy, phrase=f"the energy for {million}"),
    )


# These come from the probe.
UNITS = (_unit("tokens"), _unit("samples"))  # the better measure of work first
STEP_RATE = Metric("steps_per_s", "Steps a second", units.large, 0, MAIN_RISK, phrase="steps a second")
STEP_TIME = Metric("step_s", "Step time", units.short_time, 0, MAIN_RISK)
MFU = Metric("mfu_pct", "MFU", _percent, 0, MAIN_RISK)
DATA_WAIT = Metric("data_wait_pct", "Data wait", _percent, 5)
PAUSED = Metric("paused_pct", "Pauses", _percent, 5, phrase="the time in pauses")
PEAK_ALLOCATED = Metric("allocated_peak_bytes", "Peak allocated", units.size, 32 * MIB, phrase="peak allocated memory")
