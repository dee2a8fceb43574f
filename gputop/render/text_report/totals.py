"""A session's time, cost, energy and goodput in words. `~` marks an estimate, and `+` a sum that lacks some GPUs."""

from math import floor, log10

from gputop import units
from gputop.advisor.accounting.goodput import USES, Totals, Use
from gputop.advisor.session.session import Session
from gputop.samples import Origin

NAMES: dict[Use, str] = {
    "productive": "productive",
    "gaps": "gaps in the work",
    "paused": "pauses",
    "stalled": "stalled",
    "warming": "warming up",
    "idle": "idle",
    "lost": "not answering",
    "unknown": "not judged",
}
NOTABLE_PCT = 0.5  # what rounds to 1%


def _marked(totals: Totals, what: str, text: str) -> str:
    return text if text == units.UNKNOWN else "~" * (what in totals.estimated) + text + "+" * (what in totals.partial)


def watched(origin: Origin, seconds: float) -> str:
    """Return the length of a recording: in readings if its interval is unknown, and with `~` if it was only stated."""
    if origin.interval_unknown:
        return units.count(round(seconds) + 1, "reading")
    return "~" * origin.clock_assumed + units.duration(seconds)


def whose_notes(session: Session) -> list[str]:
    if not (session.users and session.shown_tracks):
        return []
    return [
        f"Time, cost, energy and goodput are those of the jobs of {', '.join(session.users)}; jobs that share a GPU "
        "take equal parts. Utilization, memory and power are those of the whole GPUs, over the whole period."
    ]


def cost(totals: Totals, use: Use | None = None) -> str:
    usd = totals.uses[use].usd if use else totals.usd
    return _marked(totals, "cost", units.dollars(usd)) if totals.gpu_s else units.UNKNOWN


def energy(totals: Totals) -> str:
    return _marked(totals, "energy", units.watt_hours(totals.energy_j))


def gpu_hours(totals: Totals, use: Use | None = None) -> str:
    hours = (totals.uses[use].gpu_s if use else totals.gpu_s) / 3600
    text = units.number(hours, digits=max(2 - floor(log10(totals.gpu_s / 3600 or 1)), 1))  # three digits of the whole
    return _marked(totals, "time", text) if hours else units.UNKNOWN


def goodput(totals: Totals) -> str:
    """A range, where the time that was not judged could change it."""
    least, unknown = totals.goodput_pct, totals.pct("unknown") or 0
    if least is None or unknown < 2 * NOTABLE_PCT:
        return units.percent(least)
    return f"{least:.0f} to {least + unknown:.0f}%"


def losses(totals: Totals) -> list[Use]:
    """Where the rest went, the most first."""
    notable = (use for use in USES if use != "productive" and (totals.pct(use) or 0) >= NOTABLE_PCT)
    return sorted(notable, key=lambda use: -totals.uses[use].gpu_s)
