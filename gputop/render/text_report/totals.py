"""A session's time, cost, energy and goodput in words. `~` marks an estimate, and `+` a sum that lacks some GPUs."""

from math import floor, log10

from gputop import units
from gputop.advisor.accounting.categories import CATEGORIES, Category
from gputop.advisor.accounting.goodput import Totals
from gputop.advisor.session.session import Session
from gputop.samples import Origin

NAMES: dict[Category, str] = {
    "productive": "productive",
    "gaps": "gaps in the work",
    "paused": "pauses",
    "stalled": "stalled",
    "warming": "warming up",
    "idle": "idle",
    "lost": "not answering",
    "unknown": "not judged",
}
NOTABLE_PCT = 0.5  # the least that rounds to 1%
RANGE_FROM_UNJUDGED_PCT = 1  # with less time unjudged, both ends of goodput's range would read the same


def _with_marks(totals: Totals, quantity: str, text: str) -> str:
    """Put `~` before the text of "time", "cost" or "energy" if it is estimated, and `+` after it if it is partial."""
    if text == units.UNKNOWN:
        return text
    if quantity in totals.estimated:
        text = f"~{text}"
    return f"{text}+" if quantity in totals.partial else text


def watched(origin: Origin, seconds: float) -> str:
    """Write the length of a recording, as a number of readings if the time between them is unknown.

    `~` marks a length that rests on an assumed interval, because the log had no timestamps.
    """
    if origin.interval_unknown:
        return units.count(round(seconds) + 1, "reading")
    return f"~{units.duration(seconds)}" if origin.clock_assumed else units.duration(seconds)


def user_filter_notes(session: Session) -> list[str]:
    """Return a note on which figures are limited to the chosen users' jobs, if the session is filtered by user."""
    if not (session.users and session.shown_tracks):
        return []
    return [
        f"Time, cost, energy and goodput are those of the jobs of {', '.join(session.users)}; jobs that share a GPU "
        "take equal parts. Utilization, memory and power are those of the whole GPUs, over the whole period."
    ]


def cost(totals: Totals, category: Category | None = None) -> str:
    """Write the cost of all the GPU time, or of the part in one `category`, such as "idle"."""
    usd = totals.uses[category].usd if category else totals.usd
    return _with_marks(totals, "cost", units.dollars(usd)) if totals.gpu_s else units.UNKNOWN


def energy(totals: Totals) -> str:
    return _with_marks(totals, "energy", units.watt_hours(totals.energy_j))


def gpu_hours(totals: Totals, category: Category | None = None) -> str:
    """Write all the GPU-hours, or those in one `category`, such as "idle".

    Every category gets the same decimals: enough to give the total three significant digits, and at least one.
    """
    gpu_s = totals.uses[category].gpu_s if category else totals.gpu_s
    if not gpu_s:
        return units.UNKNOWN
    decimals = max(2 - floor(log10(totals.gpu_s / units.HOUR_S)), 1)
    return _with_marks(totals, "time", units.number(gpu_s / units.HOUR_S, digits=decimals))


def gpu_time(totals: Totals, gpu_count: int) -> str:
    """Write all the GPU time for a sentence: "24 s" on one GPU, and "3 min of GPU time" or "12.5 GPU-hours" on more."""
    duration = _with_marks(totals, "time", units.duration(totals.gpu_s))
    if gpu_count == 1:
        return duration
    return f"{duration} of GPU time" if totals.gpu_s < units.HOUR_S else f"{gpu_hours(totals)} GPU-hours"


def goodput(totals: Totals) -> str:
    """Write the productive share of the GPU time, as a range if time that could not be classed may add to it."""
    least_pct, unjudged_pct = totals.goodput_pct, totals.pct("unknown") or 0
    if least_pct is None or unjudged_pct < RANGE_FROM_UNJUDGED_PCT:
        return units.percent(least_pct)
    return f"{least_pct:.0f} to {least_pct + unjudged_pct:.0f}%"


def losses(totals: Totals) -> list[Category]:
    """Return the unproductive categories, such as "idle", that took a notable share of the GPU time, largest first."""
    notable = (
        category for category in CATEGORIES if category != "productive" and (totals.pct(category) or 0) >= NOTABLE_PCT
    )
    return sorted(notable, key=lambda category: -totals.uses[category].gpu_s)
