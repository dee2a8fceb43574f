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
    """Write a number in at most five characters. Only a value under 10 that does not round to 0 gets `decimals`."""
    if value >= 9999.5:
        return units.large(value)
    return units.number(value, digits=decimals if 0.005 <= value < 9.95 else 0)


def _wasted_hours(gpu_time: GpuTime) -> str:
    """Write the wasted GPU-hours in a few characters, such as "~1.5"."""
    return f"~{_five_characters(gpu_time.wasted_s / units.HOUR_S, decimals=1)}"


@dataclass
class FleetTick:
    """What the screens show of a fleet at one tick. It is computed once, so that a key press costs only the drawing."""

    fleet: Fleet
    waste: FleetWaste
    notices: list[Notice]
    drawn: dict[object, Any] = field(default_factory=dict)  # a cache of the parts that were drawn for this tick

    @classmethod
    def of(cls, fleet: Fleet, exactly: bool = True) -> "FleetTick":
        """Compute the fleet's waste and notices. Unless `exactly`, each host is as of its rules' last run."""
        waste = fleet_waste(fleet, exactly)
        return cls(fleet, waste, notices(fleet, waste))

    @property
    def headings(self) -> tuple[str, str]:
        """The headings of the columns for waste now and waste so far: in money if prices are known, else in GPUs."""
        return ("Waste/h", "So far") if self.waste.is_priced else ("Wasting", "GPU-h")

    def waste_text(self, spend: GpuTime) -> str:
        """Write the wasted part of some GPU time for a column: in dollars if it has a price, and else in GPU-hours.

        A `+` after the dollars says that GPUs with no price wasted time too.
        """
        if not spend.is_judged:
            return units.UNKNOWN
        if spend.priced_s:
            dollars = f"~${_five_characters(spend.wasted_usd, decimals=2)}"
            return f"{dollars}+" if spend.unpriced_waste_s > 0 else dollars
        # In a column of dollars, hours need their unit.
        return f"{_wasted_hours(spend)} h" if self.waste.is_priced else _wasted_hours(spend)

    def rate(self, now: GpuTime) -> str:
        """Write the present rate of waste for a sentence. `now` covers one hour, so its GPU-hours are a GPU count."""
        return f"{self.waste_text(now)}/h" if now.priced_s else f"{_wasted_hours(now)} GPUs"


def share(spend: GpuTime) -> str:
    """Write the share of some GPU time that was wasted, such as "~35%"."""
    return units.UNKNOWN if spend.wasted_pct is None else f"~{units.percent(spend.wasted_pct)}"
