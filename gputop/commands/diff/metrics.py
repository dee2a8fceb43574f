"""The metrics that `gputop diff` compares between two runs."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from gputop import units
from gputop.samples import Reading
from gputop.units import MIB, small_dollars

# A metric's alpha is the share of unchanged pairs of runs that it may call changed. Those that a verdict rests on get
# the most. The sum stays under 1 - JOINT_LEVEL, so that all the intervals hold together with that confidence.
JOINT_LEVEL, MAIN_ALPHA, MINOR_ALPHA = 0.95, 0.015, 0.002
JOULES_PER_WATT_HOUR = 3600


class Metric(NamedTuple):
    """One figure that is compared: a row of the table, and a key of the JSON."""

    name: str
    label: str
    format: Callable[[float | None], str]
    resolution: float = 0  # a smaller difference is rounding, however large a share of the value it is
    alpha: float = MINOR_ALPHA  # the significance level of its test
    field: str = ""  # of a Reading, if that is not its name
    phrase: str = ""  # its name in a sentence, if that is not its label

    @property
    def read(self) -> Callable[[Reading], float | None]:
        """The function that takes this metric's value from a reading."""
        return attrgetter(self.field or self.name)


def _percent(value: float | None) -> str:
    return units.number(value, "%", 1)


def _joules_or_watt_hours(energy_j: float | None) -> str:
    if energy_j and energy_j < JOULES_PER_WATT_HOUR:
        return f"{units.three_digits(energy_j)} J"
    return units.watt_hours(energy_j)


# These are in every reading.
UTIL = Metric("util_pct", "Utilization", _percent, resolution=0.5, alpha=MAIN_ALPHA, field="mean_util_pct")
POWER = Metric("power_w", "Power", units.watts, resolution=0.5, alpha=MAIN_ALPHA)
MEMORY = Metric("memory_used_bytes", "Memory", units.size, resolution=32 * MIB)
CLOCK = Metric("sm_clock_mhz", "SM clock", lambda mhz: units.number(mhz, " MHz"), resolution=15)
COUNTERS = (  # unlike utilization, these tell work from waiting
    Metric("sm_active_pct", "SM activity", _percent, resolution=1),
    Metric("tensor_pct", "Tensor cores", _percent, resolution=1),
    Metric("dram_pct", "Bandwidth", _percent, resolution=1),
    Metric("memory_bus_pct", "Memory bus", _percent, resolution=1),
)
LOAD_METRICS = (UTIL, *COUNTERS, CLOCK, MEMORY, POWER)

# These follow from the others, or have one value for a whole run.
PEAK_MEMORY = Metric("memory_peak_bytes", "Peak memory", units.size, resolution=32 * MIB)
ENERGY_RATE = Metric("energy_j_per_hour", "Energy an hour", units.watt_hours, resolution=1800, alpha=MAIN_ALPHA)
COST_RATE = Metric("usd_per_hour", "Cost an hour", units.dollars)
JOB_TIME = Metric("job_s", "Whole job: time", units.elapsed, resolution=5, phrase="time")
JOB_ENERGY = Metric("job_energy_j", "Whole job: energy", units.watt_hours, phrase="energy")
JOB_COST = Metric("job_usd", "Whole job: cost", units.dollars, phrase="cost")


class WorkUnit(NamedTuple):
    """What a job's work is counted in, with the metrics for its rate and for the cost and energy of a million."""

    name: str
    rate: Metric
    cost: Metric
    energy: Metric


def _work_unit(name: str) -> WorkUnit:
    """Return the metrics for work that is counted in "tokens" or "samples"."""
    million = f"a million {name}"
    return WorkUnit(
        name,
        Metric(f"{name}_per_s", f"{name.title()} a second", units.large, alpha=MAIN_ALPHA, phrase=f"{name} a second"),
        Metric(f"usd_per_million_{name}", f"Cost, 1M {name}", small_dollars, phrase=f"the cost of {million}"),
        Metric(
            f"energy_j_per_million_{name}",
            f"Energy, 1M {name}",
            _joules_or_watt_hours,
            phrase=f"the energy for {million}",
        ),
    )


# These come from the probe.
TOKENS, SAMPLES = _work_unit("tokens"), _work_unit("samples")
WORK_UNITS = (TOKENS, SAMPLES)  # the better measure of work first
STEP_RATE = Metric("steps_per_s", "Steps a second", units.large, alpha=MAIN_ALPHA, phrase="steps a second")
STEP_TIME = Metric("step_s", "Step time", units.short_time, alpha=MAIN_ALPHA)
MFU = Metric("mfu_pct", "MFU", _percent, alpha=MAIN_ALPHA)
DATA_WAIT = Metric("data_wait_pct", "Data wait", _percent, resolution=5)
PAUSED = Metric("paused_pct", "Pauses", _percent, resolution=5, phrase="the time in pauses")
PEAK_ALLOCATED = Metric(
    "allocated_peak_bytes", "Peak allocated", units.size, resolution=32 * MIB, phrase="peak allocated memory"
)
