"""Build the JSON report of `gputop whatif`."""

from typing import Any

from gputop.commands.whatif.recorded import JobDescription
from gputop.estimate.speed import Workload
from gputop.estimate.speed.forecast import Forecast, Setting
from gputop.render.json_values import estimate_json


def _rounded(value: float | None, decimals: int | None = None) -> float | None:
    return None if value is None else round(value, decimals)


def _setting_json(setting: Setting) -> dict[str, Any]:
    """Describe the GPUs, precision, batch and price of the job, before or after the change."""
    return {
        "catalog_id": setting.card.id if setting.card else None,
        "gpus": setting.gpus,
        "precision": setting.precision,
        "batch_size": setting.batch,
        "mig_sevenths": setting.sevenths,
        "power_limit_w": setting.power_limit_w,
        "usd_per_hour": _rounded(setting.usd_per_hour, 4),
        "price_source": setting.price.source if setting.price else None,
        "price_date": setting.price.date if setting.price else None,
    }


def whatif_report(
    job: JobDescription,
    workload: Workload,
    current: Setting,
    proposed: Setting,
    result: Forecast,
    assumptions: list[str],
) -> dict[str, Any]:
    """Return the whole report: the job, both settings, the forecast and what it assumes."""
    readings = {name: getattr(workload, name) for name in ("util_pct", "sm_active_pct", "power_w")}
    return {
        "schema": "gputop.whatif/1",
        "simulated": job.simulated,
        "workload": workload.kind,
        "family": workload.family,
        "observed": {name: _rounded(value, 1) for name, value in readings.items()}
        | {"memory_bytes": _rounded(workload.memory_bytes)},
        "from": _setting_json(current),
        "to": _setting_json(proposed),
        "speedup": estimate_json(result.speedup, round, 4),
        "memory_bytes": estimate_json(result.memory_bytes, round),
        "usable_bytes": _rounded(result.usable_bytes),
        "fits": result.fits,
        "cost_factor": estimate_json(result.cost_factor, round, 4),
        "energy_factor": estimate_json(result.energy_factor, round, 4),
        "assumed": assumptions,
        "notes": list(job.notes),
    }
