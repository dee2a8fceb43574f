"""The result of `gputop bench` as JSON, which is also how a run is saved."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gputop import __version__
from gputop.advisor.advice import Advice
from gputop.commands.bench.comparison import Comparison, SpeedChange
from gputop.commands.bench.load import SustainedLoad
from gputop.commands.bench.reference import Reference
from gputop.commands.bench.results import TESTS, BenchResult, Measurement, SavedRun, start_and_end
from gputop.commands.bench.verdict import DeviceFacts, Judgement
from gputop.privacy.redact import printable
from gputop.render.json_values import Json, significant
from gputop.when import local_time

SCHEMA = "gputop.bench/1"
HISTORY_SCHEMA = "gputop.bench-history/1"
CREDIT = "Published figures: Stas Bekman's ml-engineering (CC BY-SA 4.0)."


class BenchReport(NamedTuple):
    """Everything that is shown about one run, as text or as JSON."""

    run: BenchResult
    device: DeviceFacts
    judgement: Judgement
    comparison: Comparison | None
    notes: list[str]
    saved_to: Path | None = None

    @property
    def credit(self) -> str | None:
        """The attribution that the published figures' licence asks for, if any is used."""
        return CREDIT if any(reference.published for reference in self.judgement.references.values()) else None


def bench_json(report: BenchReport) -> Json:
    """Return the document that --json prints, and that is saved."""
    run, device, judgement, comparison, notes, saved_to = report
    return {
        "schema": SCHEMA,
        "gputop": __version__,
        "verdict": judgement.verdict,
        "reasons": judgement.reasons,
        **_time_json(run),
        "utc_offset_s": run.utc_offset_s,
        "device": {
            "kind": "cpu" if run.on_cpu else "cuda",
            "id": run.device_id,
            "name": run.name,
            "index": device.gpu.device.index if device.gpu else None,
            "catalog_id": device.card.id if device.card else None,
            "shared": run.shared,
        },
        "setup": dict(run.setup),
        "tests": {measurement.test: _test_json(measurement, report) for measurement in run.measurements},
        "load": _load_json(device.load) if device.load else None,
        "advice": [_advice_json(advice) for advice in judgement.advice],
        "compared_with": _comparison_json(comparison) if comparison else None,
        "notes": [*judgement.remarks, *notes],
        "credit": report.credit,
        "saved_to": str(saved_to) if saved_to else None,
    }


def _time_json(run: BenchResult) -> Json:
    return {"time": local_time(run.time_s, run.utc_offset_s).isoformat(timespec="seconds"), "time_s": run.time_s}


def _test_json(measurement: Measurement, report: BenchReport) -> Json:
    """Return one test's value, its references, whether it is slow, and its change since the earlier run."""
    test, values = measurement.test, measurement.values
    reference = report.judgement.references.get(test, Reference())
    change = report.comparison.tests.get(test) if report.comparison else None
    is_judged = reference.floor and not report.run.shared
    document: Json = {
        "outcome": measurement.outcome,
        "detail": measurement.detail,
        "value": significant(measurement.value) if values else None,
        "unit": TESTS[test].unit,
        "noise_pct": round(100 * measurement.noise, 2) if values else None,
    }
    if test == "sustained":
        first, last = start_and_end(values) if values else (None, None)
        document |= {"first": significant(first), "last": significant(last)}
    return document | {
        **{name: significant(value) for name, value in reference._asdict().items()},
        "slow": (test in report.judgement.slow_tests) if is_judged else None,
        "change": _change_json(change) if change else None,
        "size": measurement.size,
        "duration_s": round(measurement.seconds, 2),
        "rounds": list(values),
    }


def _change_json(change: SpeedChange) -> Json:
    return {
        "before": significant(change.before),
        "speed_pct": round(100 * change.gain, 1),
        "margin_pct": round(100 * change.margin, 1),
        "real": change.is_real,
    }


def _load_json(load: SustainedLoad) -> Json:
    return load._asdict() | {
        "power_headroom_w": significant(load.power_headroom_w),
        "thermal_headroom_c": significant(load.thermal_headroom_c),
        "link": load.link._asdict() if load.link else None,
    }


def _advice_json(advice: Advice) -> Json:
    return {
        "rule": advice.rule,
        "severity": advice.severity,
        "title": advice.title,
        "evidence": advice.evidence,
        "action": advice.whole_action,
    }


def _comparison_json(comparison: Comparison) -> Json:
    changed = {name: {"before": old, "now": new} for name, (old, new) in comparison.setup.items()}
    return {**_time_json(comparison.baseline), "changed": changed}


def result_from_json(document: Json) -> BenchResult:
    """Read a run back from a saved document, without any tests that a later gputop added.

    A damaged document raises a built-in error, such as ValueError, KeyError or TypeError.
    """
    if document["schema"] != SCHEMA:
        raise ValueError("not a result of gputop bench")
    measurements = tuple(
        Measurement(name, test["outcome"], float(test["duration_s"]), tuple(map(float, test["rounds"])), test["size"])
        for name, test in document["tests"].items()
        if name in TESTS
    )
    setup = {name: printable(value) if isinstance(value, str) else value for name, value in document["setup"].items()}
    device = document["device"]
    result = BenchResult(
        time_s=float(document["time_s"]),
        utc_offset_s=int(document["utc_offset_s"]),
        device_id=printable(device["id"]),
        name=printable(device["name"]),
        setup=setup,
        measurements=measurements,
        shared=bool(device["shared"]),
    )
    _check_numbers(result)
    return result


def _check_numbers(result: BenchResult) -> None:
    """Raise an error now for a number in a saved run that would later break a division or the formatting of a date."""
    numbers = [value for value in result.setup.values() if not isinstance(value, str | None)]
    numbers += [value for measurement in result.measurements for value in measurement.values]
    if not all(0 < value < math.inf for value in numbers):
        raise ValueError("a number is not positive and finite")
    local_time(result.time_s, result.utc_offset_s)


def history_json(saved: Sequence[SavedRun], notes: list[str]) -> Json:
    """Return the document that --history --json prints."""
    runs = [
        {
            **_time_json(run),
            "verdict": verdict,
            "device": {"id": run.device_id, "name": run.name, "shared": run.shared},
            "setup": dict(run.setup),
            "tests": {
                test: {"value": significant(measurement.value), "unit": TESTS[test].unit}
                for test, measurement in run.measured.items()
            },
            "saved_to": str(path),
        }
        for run, verdict, path in saved
    ]
    return {"schema": HISTORY_SCHEMA, "runs": runs, "notes": notes}
