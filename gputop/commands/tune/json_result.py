"""The result of `gputop tune` as JSON. Its fields are a public interface."""

from gputop.commands.tune.search import Recommendation
from gputop.commands.tune.space import shell_line
from gputop.commands.tune.trial import Trial
from gputop.commands.tune.tuning import Tuning
from gputop.render.json_values import Json, significant

SCHEMA = "gputop.tune/1"
PROBE_FIELDS = ("batch_size", "accumulation_steps", "workers", "precision", "device", "workload")
MAX_EXACT_DIGITS = 15  # a reader that takes JSON numbers as floats would round a longer one


def tune_json(tuning: Tuning) -> Json:
    """Return the document that --json prints and --output writes."""
    recommendation, limit_bytes = tuning.recommendation, tuning.memory_budget.limit_bytes
    document: Json = {"schema": SCHEMA}
    if tuning.error:
        document["error"] = {"code": tuning.error.code, "message": str(tuning.error)}
    return document | {
        "command": shell_line(tuning.template),
        "ended": tuning.ended,
        "duration_s": round(tuning.seconds, 1),
        "throughput_unit": f"{tuning.unit}_per_s",
        "memory_of": "host" if tuning.uses_host_memory else "gpu",
        "memory_limit_bytes": None if limit_bytes is None else int(limit_bytes),
        "recommendation": _recommendation_json(tuning, recommendation) if recommendation else None,
        "trials": [_trial_json(tuning, trial) for trial in tuning.trials],
        "notes": tuning.notes(),
    }


def _recommendation_json(tuning: Tuning, recommendation: Recommendation) -> Json:
    trial = recommendation.trial
    return {
        "values": _values_json(tuning, trial),
        "throughput": _throughput_json(trial),
        "memory_bytes": trial.memory_bytes,
        "batch_size": trial.setting.batch if tuning.space.batches else None,
        "of_best_pct": round(100 * trial.rate / recommendation.fastest.rate, 1),
        "command": shell_line(tuning.command(trial)),
    }


def _trial_json(tuning: Tuning, trial: Trial) -> Json:
    """Describe one trial. "probe" has the job's settings as gputop's probe saw them from inside the process."""
    return {
        "values": _values_json(tuning, trial),
        "outcome": trial.outcome,
        "cause": trial.cause,
        "throughput": _throughput_json(trial),
        "settled": trial.settled,
        "memory_bytes": trial.memory_bytes,
        "duration_s": round(trial.seconds, 1),
        "timed_steps": trial.steps,
        "ranks": trial.ranks or None,
        "probe": {name: getattr(trial.facts, name) for name in PROBE_FIELDS} if trial.facts else None,
        "log_tail": list(trial.log_tail),
    }


def _values_json(tuning: Tuning, trial: Trial) -> Json:
    """Return the value of each placeholder in a trial: a number if it is a plain integer, and otherwise a string."""
    values = tuning.space.values(trial.setting)
    return {name: int(value) if _is_plain_integer(value) else value for name, value in values.items()}


def _is_plain_integer(text: str) -> bool:
    """Return whether the text would read back unchanged from a JSON number, as "8" would and "08" would not."""
    is_digits = text.isascii() and text.isdecimal()
    return is_digits and len(text) <= MAX_EXACT_DIGITS and str(int(text)) == text


def _throughput_json(trial: Trial) -> Json | None:
    """Return a trial's throughput with its 80% confidence interval, or None unless the trial succeeded."""
    if not (trial.rate and trial.throughput):
        return None
    value, low, high = map(significant, trial.throughput)
    if not trial.has_range:
        low = high = None
    return {"value": value, "low": low, "high": high}
