"""`gputop diff --json`. docs/diff.md describes it; its fields are a public interface."""

from collections.abc import Sequence

from gputop import __version__
from gputop.advisor.advice import Advice
from gputop.advisor.compare.changes import Change
from gputop.advisor.compare.comparison import Comparison
from gputop.advisor.compare.metrics import JOINT_LEVEL
from gputop.advisor.compare.run import Run
from gputop.advisor.compare.uncertainty import Interval
from gputop.advisor.compare.verdict import NO_THROUGHPUT, verdict_of
from gputop.output.report import Json

SCHEMA = "gputop.diff/1"


def diff_json(seen: Comparison, files: Sequence[str]) -> Json:
    verdict = verdict_of(seen)
    return {
        "schema": SCHEMA,
        "gputop": __version__,
        "simulated": seen.a.origin.simulated or seen.b.origin.simulated,
        "verdict": verdict.word,
        "basis": verdict.basis,
        "grounds": verdict.grounds,
        "assumes": verdict.assumes,
        "next_step": verdict.next_step,
        "caveat": NO_THROUGHPUT,
        "joint_level": JOINT_LEVEL,
        "metrics": {metric.name: _change(change) for metric, change in seen.changes.items()},
        "setup": {each.name: {"a": each.a, "b": each.b} for each in seen.setup},
        "advice": {"gone": _advice(seen.gone), "new": _advice(seen.new), "kept": _advice(seen.kept)},
        "a": _run(seen.a, files[0]),
        "b": _run(seen.b, files[1]),
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)


def _ranged(value: float | None, interval: Interval | None, scale: float = 1) -> Json | None:
    if value is None:
        return None
    ends = zip(("value", "low", "high"), (value, *(interval or (None, None))))
    return {name: _rounded(end and scale * end) for name, end in ends}


def _change(change: Change) -> Json:
    return {
        "a": _rounded(change.a),
        "b": _rounded(change.b),
        "call": change.call,
        "difference": None if change.a is None or change.b is None else _ranged(change.b - change.a, change.difference),
        "change_pct": _ranged(change.share, change.relative, 100),
        "level": change.difference and 1 - change.metric.risk,
        "estimated": any(change.estimated),
    }


def _advice(advice: Sequence[Advice]) -> list[Json]:
    return [{"rule": each.rule, "severity": each.severity, "title": each.title} for each in advice]


def _run(run: Run, file: str) -> Json:
    return {
        "file": file,
        "simulated": run.origin.simulated,
        "clock_assumed": run.origin.clock_assumed,
        "duration_s": run.duration_s,
        "gpus": run.gpus,
        "pid": run.pid,
        "setup": run.settings,
        "stretches": [{"from_s": from_s, "until_s": until_s} for from_s, until_s in run.stretches],
        "stable_s": round(run.stable_s, 1),
        "cycles": run.cycles or None,
        "whole_job": run.whole is not None,
        "notes": list(run.notes),
    }
