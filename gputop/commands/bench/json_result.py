"""The result of `gputop bench` as JSON, which is also how a run is saved."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gputop import __version__
from gputop.commands.bench.change import Comparison
from gputop.commands.bench.load import Load
from gputop.commands.bench.reference import Reference
from gputop.commands.bench.results import TESTS, BenchResult, Measurement
from gputop.commands.bench.verdict import Judgement, Subject
from gputop.privacy.redact import printable
from gputop.render.json_values import Json, significant
from gputop.when import local_time

SCHEMA = "gputop.bench/1"
CREDIT = "Published figures: Stas Bekman's ml-engineering (CC BY-SA 4.0)."


class Result(NamedTuple):
    run: BenchResult
    subject: Subject
    judgement: Judgement
    comparison: Comparison | None
    notes: list[str]
    path: Path | None = None


def _when(run: BenchResult) -> Json:
    return {"time": local_time(run.time_s, run.utc_offset_s).isoformat(timespec="seconds"), "time_s": run.time_s}


def _test(each: Measurement, result: Result) -> Json:
    reference = result.judgement.references.get(each.test, Reference())
    change = result.comparison.tests.get(each.test) if result.comparison else None
    first, last = each.ends if each.values and each.test == "sustained" else (None, None)
    return {
        "outcome": each.outcome,
        "detail": each.detail,
        "value": significant(each.value) if each.values else None,
        "unit": TESTS[each.test].unit,
        "noise_pct": round(100 * each.noise, 2) if each.values else None,
        **({"first": significant(first), "last": significant(last)} if each.test == "sustained" else {}),
        **{name: significant(value) for name, value in reference._asdict().items()},
        "slow": each.test in result.judgement.slow_tests if reference.floor and not result.run.shared else None,
        "change": change
        and {
            "before": significant(change.before),
            "speed_pct": round(100 * change.gain, 1),
            "margin_pct": round(100 * change.margin, 1),
            "real": change.is_real,
        },
        "size": each.size,
        "duration_s": round(each.seconds, 2),
        "rounds": list(each.values),
    }


def _load(load: Load) -> Json:
    headroom = {name: significant(getattr(load, name)) for name in ("power_headroom_w", "thermal_headroom_c")}
    return load._asdict() | headroom | {"link": load.link and load.link._asdict()}


def bench_json(result: Result) -> Json:
    run, subject, judgement, comparison, notes, path = result
    return {
        "schema": SCHEMA,
        "gputop": __version__,
        "verdict": judgement.verdict,
        "reasons": judgement.reasons,
        **_when(run),
        "utc_offset_s": run.utc_offset_s,
        "device": {
            "kind": "cpu" if run.on_cpu else "cuda",
            "id": run.key,
            "name": run.name,
            "index": subject.gpu and subject.gpu.device.index,
            "catalog_id": subject.card and subject.card.id,
            "shared": run.shared,
        },
        "setup": dict(run.setup),
        "tests": {each.test: _test(each, result) for each in run.measurements},
        "load": subject.load and _load(subject.load),
        "advice": [
            {
                **{name: getattr(each, name) for name in ("rule", "severity", "title", "evidence")},
                "action": each.whole_action,
            }
            for each in judgement.advice
        ],
        "compared_with": comparison
        and _when(comparison.last)
        | {"changed": {name: {"before": old, "now": new} for name, (old, new) in comparison.setup.items()}},
        "notes": [*judgement.remarks, *notes],
        "credit": CREDIT if any(each.published for each in judgement.references.values()) else None,
        "saved_to": path and str(path),
    }


def run_from(document: Json) -> BenchResult:
    """Raises one of Python's own errors if it is no such document. Tests that a later gputop added are left out."""
    measurements = tuple(
        Measurement(test, each["outcome"], float(each["duration_s"]), tuple(map(float, each["rounds"])), each["size"])
        for test, each in document["tests"].items()
        if test in TESTS
    )
    setup = {name: printable(value) if isinstance(value, str) else value for name, value in document["setup"].items()}
    numbers = [value for value in setup.values() if not isinstance(value, str | None)]
    numbers += [value for each in measurements for value in each.values]
    if document["schema"] != SCHEMA or not all(0 < value < math.inf for value in numbers):
        raise ValueError
    key, name = (printable(document["device"][field]) for field in ("id", "name"))
    when = float(document["time_s"]), int(document["utc_offset_s"])
    local_time(*when)
    return BenchResult(*when, key, name, setup, measurements, bool(document["device"]["shared"]))


def history_json(saved: Sequence[tuple[BenchResult, str, Path]], notes: list[str]) -> Json:
    runs = [
        {
            **_when(run),
            "verdict": verdict,
            "device": {"id": run.key, "name": run.name, "shared": run.shared},
            "setup": dict(run.setup),
            "tests": {
                test: {"value": significant(each.value), "unit": TESTS[test].unit}
                for test, each in run.measured.items()
            },
            "saved_to": str(path),
        }
        for run, verdict, path in saved
    ]
    return {"schema": "gputop.bench-history/1", "runs": runs, "notes": notes}
