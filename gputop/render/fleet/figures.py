"""A fleet at one moment, and its waste in words. Waste is always an estimate, so it is marked with `~`."""

from dataclasses import dataclass, field
from typing import Any

from gputop import units
from gputop.advisor.accounting.ledger import GpuTime
from gputop.advisor.accounting.standings import FleetWaste, fleet_waste
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.fleet import Fleet
from gputop.render.fleet.notices import Notice, notices
from gputop.rule_list import RULES

CAUSE_NAMES = {
    "idle": "idle",
    "stalled": "stalled",
    "gaps": "gaps in the work",
    "paused": "pauses",
    "warming": "warming up",
    "lost": "not answering",
    "slow": "slower than it could be",
}


def status_word_of(finding: Finding) -> str:
    """Return a word or two for a job or host that has this finding, such as "hung" or "starved"."""
    rule = RULES[finding.advice.rule]
    return rule.status_word or rule.topic.lower()


def _five_characters(value: float, decimals: int) -> str:
    """Write a number in at most five characters, such as "1.25", "1,250" or "12.5k".

    Only a value under 10 that does not round to 0 is written with `decimals` decimal places.
    """
    if value >= 9999.5:
        return units.large(value)
    return units.number(value, digits=decimals if 0.005 <= value < 9.95 else 0)


def _wasted_hours(gpu_time: GpuTime) -> str:
    """Write the wasted GPU-hours in a few characters, such as "~1.5"."""
    return f"~{_five_characters(gpu_time.wasted_s / units.HOUR_S, decimals=1)}"


@dataclass
class FleetTick:
    """The wasted GPU time and the list of problems (`notices`) of a group of hosts at one moment.

    It is computed once for each refresh, so that a key press costs only the drawing.
    """

    fleet: Fleet
    waste: FleetWaste
    notices: list[Notice]
    drawn: dict[object, Any] = field(default_factory=dict)  # a cache of the parts that were drawn for this tick

    @classmethod
    def of(cls, fleet: Fleet, exactly: bool = True) -> "FleetTick":
        """Compute the hosts' wasted GPU time and list of problems.

        `exactly` analyses every host up to its latest sample. Without it, each host's last routine analysis is reused,
        which is far cheaper.
        """
        waste = fleet_waste(fleet, exactly)
        return cls(fleet, waste, notices(fleet, waste))

    @property
    def headings(self) -> tuple[str, str]:
        """The headings of the columns for waste now and waste so far: in money if prices are known, else in GPUs."""
        return ("Waste/h", "So far") if self.waste.is_priced else ("Wasting", "GPU-h")

    def waste_text(self, gpu_time: GpuTime) -> str:
        """Write the wasted part of some GPU time for a column: in dollars if it has a price, and else in GPU-hours.

        A `+` after the dollars says that GPUs with no price wasted time too.
        """
        if not gpu_time.is_judged:  # too little of it could be classed as useful or wasted
            return units.UNKNOWN
        if gpu_time.priced_s:
            dollars = f"~${_five_characters(gpu_time.wasted_usd, decimals=2)}"
            return f"{dollars}+" if gpu_time.unpriced_waste_s > 0 else dollars
        # In a column of dollars, hours need their unit.
        return f"{_wasted_hours(gpu_time)} h" if self.waste.is_priced else _wasted_hours(gpu_time)

    def rate(self, hour_at_present_rate: GpuTime) -> str:
        """Write a rate of waste as "~$1.20/h" or, without prices, as "~1.5 GPUs", which is GPU-hours per hour."""
        return (
            f"{self.waste_text(hour_at_present_rate)}/h"
            if hour_at_present_rate.priced_s
            else f"{_wasted_hours(hour_at_present_rate)} GPUs"
        )


def share(gpu_time: GpuTime) -> str:
    """Write the share of some GPU time that was wasted, such as "~35%"."""
    return units.UNKNOWN if gpu_time.wasted_pct is None else f"~{units.percent(gpu_time.wasted_pct)}"
