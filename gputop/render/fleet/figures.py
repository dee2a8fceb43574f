"""A fleet at one moment, and its waste in words. Waste is always an estimate."""

from dataclasses import dataclass, field
from typing import Any

from gputop import units
from gputop.advisor.accounting.standings import FleetWaste, standings
from gputop.advisor.accounting.waste import HOUR_S, GpuTime
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.fleet import Fleet
from gputop.render.advice import TOPICS
from gputop.render.fleet.notices import Notice, notices

CAUSE_NAMES = {
    "idle": "idle",
    "stalled": "stalled",
    "gaps": "gaps in the work",
    "paused": "pauses",
    "warming": "warming up",
    "lost": "not answering",
    "slow": "slower than it could be",
}
_WORDS = {
    "gpu-fault": "faulty",
    "thermal-throttle": "hot",
    "power-throttle": "throttled",
    "link-degraded": "slow link",
    "hang": "hung",
    "straggler": "straggler",
    "memory-leak": "leaking",
    "input-starved": "starved",
    "gpu-downgrade": "oversized",
}


def in_a_word(finding: Finding) -> str:
    return _WORDS.get(finding.advice.rule) or TOPICS[finding.advice.rule].lower()


def _short(value: float, digits: int) -> str:
    """In at most five characters."""
    return units.large(value) if value >= 9999.5 else f"{value:,.{digits if 0.005 <= value < 9.95 else 0}f}"


@dataclass
class Moment:
    """Taken once for each tick, so that a key costs only the drawing."""

    fleet: Fleet
    standings: FleetWaste
    notices: list[Notice]
    drawn: dict[object, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, fleet: Fleet, exactly: bool = True) -> "Moment":
        return cls(fleet, found := standings(fleet, exactly), notices(fleet, found))

    @property
    def headings(self) -> tuple[str, str]:
        """For waste now and so far. An hour's waste of GPU-hours is a number of GPUs."""
        return ("Waste/h", "So far") if self.standings.is_priced else ("Wasting", "GPU-h")

    def waste(self, spend: GpuTime) -> str:
        """For a column. Among dollars, what has no price is in GPU-hours."""
        if not spend.is_judged:
            return units.UNKNOWN
        if spend.priced_s:
            return f"~${_short(spend.wasted_usd, 2)}" + "+" * (spend.unpriced_waste_s > 0)
        return f"~{_short(spend.wasted_s / HOUR_S, 1)}" + " h" * self.standings.is_priced

    def rate(self, now: GpuTime) -> str:
        """For a sentence."""
        return f"{self.waste(now)}/h" if now.priced_s else f"~{_short(now.wasted_s / HOUR_S, 1)} GPUs"


def share(spend: GpuTime) -> str:
    return units.UNKNOWN if spend.wasted_pct is None else f"~{units.percent(spend.wasted_pct)}"
