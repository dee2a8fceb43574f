"""A forecast of `gputop whatif`, as JSON and as text."""

from typing import Any

from gputop import units
from gputop.commands.whatif.recorded import Described
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import Workload
from gputop.estimate.speed.forecast import Forecast, Setting
from gputop.render.json_values import ranged
from gputop.render.lines import Line, labelled, stack
from gputop.render.terminal import fact_lines, text_width

_FITS = {"yes": "fits in", "likely": "probably fits in", "no": "does not fit in"}


def _setting(setting: Setting) -> dict[str, Any]:
    return {
        "catalog_id": setting.card.id if setting.card else None,
        "gpus": setting.gpus,
        "precision": setting.precision,
        "batch_size": setting.batch,
        "mig_sevenths": setting.sevenths,
        "power_limit_w": setting.power_limit_w,
        "usd_per_hour": setting.usd_per_hour and round(setting.usd_per_hour, 4),
        "price_source": setting.price.source if setting.price else None,
        "price_date": setting.price.date if setting.price else None,
    }


def as_json(
    job: Described, work: Workload, now: Setting, to: Setting, result: Forecast, assumed: list[str]
) -> dict[str, Any]:
    readings = {name: getattr(work, name) for name in ("util_pct", "sm_active_pct", "power_w")}
    return {
        "schema": "gputop.whatif/1",
        "simulated": job.simulated,
        "workload": work.kind,
        "family": work.family,
        "observed": {name: value and round(value, 1) for name, value in readings.items()}
        | {"memory_bytes": work.memory_bytes and round(work.memory_bytes)},
        "from": _setting(now),
        "to": _setting(to),
        "speedup": ranged(result.speedup, round, 4),
        "memory_bytes": ranged(result.memory_bytes, round),
        "usable_bytes": result.usable_bytes and round(result.usable_bytes),
        "fits": result.fits,
        "cost_factor": ranged(result.cost_factor, round, 4),
        "energy_factor": ranged(result.energy_factor, round, 4),
        "assumed": assumed,
        "notes": list(job.notes),
    }


def _in_words(setting: Setting) -> str:
    card = setting.card.label if setting.card else "an unknown GPU"
    total = setting.price and setting.price._replace(usd_per_hour=setting.usd_per_hour or 0)
    parts = (
        f"{setting.gpus} × " * (setting.gpus > 1) + card + f" {setting.sevenths}g slice" * bool(setting.sevenths),
        setting.precision,
        setting.batch and f"batch {setting.batch}",
        setting.power_limit_w and f"limited to {units.watts(setting.power_limit_w)}",
        total and f"{total}" + f" of {total.date}" * bool(total.date),
    )
    return ", ".join(str(part) for part in parts if part)


def _job_in_words(work: Workload) -> str:
    parts = (
        work.kind,
        work.family,
        work.util_pct is not None and f"utilization {units.percent(work.util_pct)}",
        work.sm_active_pct is not None and f"SMs {units.percent(work.sm_active_pct)} active",
        work.memory_bytes and units.size(work.memory_bytes),
        work.power_w and units.watts(work.power_w),
    )
    return ", ".join(str(part) for part in parts if part)


def _factor(estimate: Estimate | None, what: str = "") -> str | None:
    """Two decimals where a few percent are the point."""
    if estimate is None or estimate.high - estimate.low >= 0.5:
        return estimate.as_factor(what) if estimate else None
    return f"~{estimate.value:.2f}×{what and ' '}{what} ({estimate.low:.2f} to {estimate.high:.2f})"


def _memory_in_words(result: Forecast) -> str | None:
    if (memory := result.memory_bytes) is None:
        return None
    room = f": {_FITS[result.fits]} the ~{units.size(result.usable_bytes)} usable" if result.fits else ""
    return f"~{units.size(memory.value)} (at most {units.size(memory.high)}){room}"


def as_lines(
    job: Described, work: Workload, now: Setting, to: Setting, result: Forecast, assumed: list[str]
) -> list[Line]:
    def rows(*entries: tuple[str, str | None], style: str = "") -> list[Line]:
        return fact_lines(entries, 9, text_width(), style)

    question = rows(("File", job.about), ("Job", _job_in_words(work)), ("Now", _in_words(now)), ("To", _in_words(to)))
    answer = rows(
        ("Speed", _factor(result.speedup)),
        ("Memory", _memory_in_words(result)),
        ("Cost", _factor(result.cost_factor, "for the same work")),
        ("Energy", _factor(result.energy_factor, "for the same work")),
        style="bold",
    )
    remarks = rows(
        *(("" if index else "Assumed", text) for index, text in enumerate(assumed)),
        *(("Note", text) for text in job.notes),
    )
    legend = labelled([], "Estimates, not measurements. A range holds about 80% of outcomes.", text_width(), "dim")
    return stack([[(" SIMULATED ", "banner")]] * job.simulated + question, answer, remarks, legend).lines
