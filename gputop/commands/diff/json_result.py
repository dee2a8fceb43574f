"""`gputop diff --json`. docs/diff.md describes it; its fields are a public interface."""

from collections.abc import Sequence

from gputop import __version__
from gputop.advisor.advice import Advice
from gputop.commands.diff.changes import Change
from gputop.commands.diff.compared_run import ComparedRun
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import JOINT_LEVEL
from gputop.commands.diff.speed import Speed
from gputop.commands.diff.verdict import caveat_of, verdict_of
from gputop.estimate.uncertainty import Interval
from gputop.render.json_values import Json, significant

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
        "caveat": caveat_of(seen),
        "joint_level": JOINT_LEVEL,
        "metrics": {name: _change(change) for name, change in seen.changes.items()},
        "setup": {each.name: {"a": each.a, "b": each.b} for each in seen.setup},
        "advice": {"gone": _advice(seen.gone), "new": _advice(seen.new), "kept": _advice(seen.kept)},
        "a": _run(seen.a, files[0]),
        "b": _run(seen.b, files[1]),
    }


def _rounded(value: float | None) -> float | None:
    """To three decimals, or for a small figure to five digits."""
    return round(value, 3) if value and abs(value) >= 1 else significant(value)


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
        "between_pauses": change.at_work and _change(change.at_work),
    }


def _advice(advice: Sequence[Advice]) -> list[Json]:
    return [{"rule": each.rule, "severity": each.severity, "title": each.title} for each in advice]


def _probe(speed: Speed) -> Json:
    return {"steps": speed.steps, **{name: _rounded(getattr(speed, name)) for name in ("from_s", "until_s", "timed_s")}}


def _run(run: ComparedRun, file: str) -> Json:
    withheld: Json = dict.fromkeys(("duration_s", "stretches", "stable_s")) if run.origin.interval_unknown else {}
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
        "probe": run.speed and _probe(run.speed),
        "notes": list(run.notes),
    } | withheld
