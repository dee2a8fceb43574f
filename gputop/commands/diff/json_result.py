"""The result of `gputop diff` as JSON. Its fields are a public interface."""

from collections.abc import Sequence

from gputop import __version__
from gputop.advisor.advice import Advice
from gputop.commands.diff.changes import Change
from gputop.commands.diff.compared_run import ComparedRun
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.metrics import JOINT_LEVEL
from gputop.commands.diff.speed import ProbedSpeed
from gputop.commands.diff.verdict import caveat_of, verdict_of
from gputop.estimate.uncertainty import Interval
from gputop.render.json_values import Json, significant

SCHEMA = "gputop.diff/1"


def diff_json(comparison: Comparison, files: Sequence[str]) -> Json:
    """Return the document that --json prints. `files` are the names of A's file and B's."""
    verdict, (file_a, file_b) = verdict_of(comparison), files
    return {
        "schema": SCHEMA,
        "gputop": __version__,
        "simulated": comparison.a.origin.simulated or comparison.b.origin.simulated,
        "verdict": verdict.outcome,
        "basis": verdict.basis,
        "grounds": verdict.grounds,
        "assumes": verdict.assumes,
        "next_step": verdict.next_step,
        "caveat": caveat_of(comparison),
        "joint_level": JOINT_LEVEL,
        "metrics": {name: _change_json(change) for name, change in comparison.changes.items()},
        "setup": {name: {"a": in_a, "b": in_b} for name, in_a, in_b in comparison.setup},
        "advice": {
            "gone": _advice_json(comparison.resolved_advice),
            "new": _advice_json(comparison.new_advice),
            "kept": _advice_json(comparison.remaining_advice),
        },
        "a": _run_json(comparison.a, file_a),
        "b": _run_json(comparison.b, file_b),
    }


def _rounded(value: float | None) -> float | None:
    """Round to three decimals, or a figure under 1 to five significant digits."""
    return round(value, 3) if value and abs(value) >= 1 else significant(value)


def _interval_json(value: float | None, interval: Interval | None, scale: float = 1) -> Json | None:
    """Return a value with the ends of its interval, if it has one, all multiplied by `scale`."""
    if value is None:
        return None
    return {
        "value": _rounded(scale * value),
        "low": _rounded(scale * interval.low) if interval else None,
        "high": _rounded(scale * interval.high) if interval else None,
    }


def _change_json(change: Change) -> Json:
    """Describe one metric in both runs. "call" says whether it changed, and "level" is its interval's confidence."""
    difference = None if change.a is None or change.b is None else change.b - change.a
    return {
        "a": _rounded(change.a),
        "b": _rounded(change.b),
        "call": change.status,
        "difference": _interval_json(difference, change.difference_interval),
        "change_pct": _interval_json(change.relative_change, change.relative_interval, scale=100),
        "level": 1 - change.metric.alpha if change.difference_interval else None,
        "estimated": any(change.estimated),
        "between_pauses": _change_json(change.between_pauses) if change.between_pauses else None,
    }


def _advice_json(advice_list: Sequence[Advice]) -> list[Json]:
    return [{"rule": advice.rule, "severity": advice.severity, "title": advice.title} for advice in advice_list]


def _probe_json(speed: ProbedSpeed) -> Json:
    """Say which training steps the run's speed was measured over."""
    return {
        "steps": speed.steps,
        "from_s": _rounded(speed.from_s),
        "until_s": _rounded(speed.until_s),
        "timed_s": _rounded(speed.timed_s),
    }


def _run_json(run: ComparedRun, file: str) -> Json:
    """Return what was compared of one run. Its times are null if it is a log whose interval is unknown."""
    has_times = not run.origin.interval_unknown
    stretches = [{"from_s": from_s, "until_s": until_s} for from_s, until_s in run.stretches]
    return {
        "file": file,
        "simulated": run.origin.simulated,
        "clock_assumed": run.origin.clock_assumed,
        "duration_s": run.duration_s if has_times else None,
        "gpus": run.gpus,
        "pid": run.pid,
        "setup": run.settings,
        "stretches": stretches if has_times else None,
        "stable_s": round(run.stable_s, 1) if has_times else None,
        "cycles": run.cycle_count or None,
        "whole_job": run.whole_job is not None,
        "probe": _probe_json(run.speed) if run.speed and not run.speed.is_logged else None,
        "logged_steps": _probe_json(run.speed) if run.speed and run.speed.is_logged else None,
        "notes": list(run.notes),
    }
