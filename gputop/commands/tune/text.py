"""The result of `gputop tune`, as text and as JSON."""

import shlex
from collections.abc import Sequence
from typing import Any

from gputop import units
from gputop.commands.tune.plot import mark_of, tune_plot
from gputop.commands.tune.search import Verdict
from gputop.commands.tune.trial import Trial
from gputop.commands.tune.tuning import Tuning
from gputop.privacy.redact import MASK, mask_words, printable
from gputop.render.json_values import significant
from gputop.render.lines import Line, cut, labelled, rule, stack, width_of
from gputop.render.terminal import PROSE_WIDTH, table

SCHEMA = "gputop.tune/1"
PLOT_ROWS = 14
VALUE_CELLS = 24
FACTS = ("batch_size", "accumulation_steps", "workers", "precision", "device", "workload")
_OUTCOMES = {"out-of-memory": "out of memory", "no-steps": "no steps", "capped": "same batch"}


def for_the_shell(words: Sequence[str]) -> str:
    """With secrets masked, and with $'...' around control characters."""
    quoted = []
    for word in mask_words(words):
        escaped = printable(word.replace("\\", "\\\\").replace("'", "\\'"))
        quoted.append(shlex.quote(word) if word.isprintable() else f"$'{escaped}'")
    return " ".join(quoted)


def _rate(value: float) -> str:
    return units.three_digits(value) if value >= 0.1 else f"{value:.2g}"


def speed(trial: Trial) -> tuple[str, str]:
    """Its throughput and the range of that."""
    if not (trial.rate and trial.throughput):
        return units.UNKNOWN, units.UNKNOWN
    value, low, high = map(_rate, trial.throughput)
    return value, f"{low} to {high}" if trial.has_range else units.UNKNOWN


def memory(trial: Trial) -> str:
    """One that was cut short needed more than it reached."""
    return ">" * bool(not trial.throughput and trial.memory_bytes) + units.size(trial.memory_bytes)


def outcome(trial: Trial) -> str:
    if trial.outcome == "ok":
        return "" if trial.settled or trial.cause == "the script finished" else "unsettled"
    return _OUTCOMES.get(trial.outcome, trial.outcome)


def _trials(tuning: Tuning, width: int) -> list[Line]:
    trials, best = sorted(tuning.trials, key=lambda trial: trial.setting[::-1]), tuning.verdict and tuning.verdict.best
    headings = [*map(printable, tuning.space.names), f"{tuning.unit.capitalize()}/s", "80% range", "Of best", "Memory"]
    rows = [
        [
            *(cut(printable(value), VALUE_CELLS) for value in tuning.space.values(trial.setting).values()),
            *speed(trial),
            units.percent(100 * trial.rate / best.rate if best and trial.rate else None),
            memory(trial),
        ]
        for trial in trials
    ]
    remarks = [outcome(trial) or "too tight" * bool(best and trial.rate > best.rate) for trial in trials]
    lines = table(headings, rows, left=0)
    if width_of(lines[0]) + 5 + max(map(len, remarks)) > width:
        lines = table([*headings[:-2], headings[-1]], [[*row[:-2], row[-1]] for row in rows], left=0)
    return [
        [("   ", ""), *lines[0]],
        *(
            [(" ", ""), mark_of(tuning, trial), (" ", ""), *line, (f"  {remark}", "dim" if trial.rate else "warning")]
            for trial, line, remark in zip(trials, lines[1:], remarks)
        ),
    ]


def _recommendation(tuning: Tuning, verdict: Verdict, width: int) -> list[Line]:
    knee, best, limit = verdict.knee, verdict.best, tuning.room.limit_bytes
    of = {"flag": "the {} limit", "gpu": "the GPU's ~{} free", "host": "the host's {} free"}[tuning.room.source]
    taken = f", in {units.size(knee.memory_bytes)}" + f" of {of.format(units.size(limit))}" * bool(limit)
    standing = f"the smallest setting within {1 - knee.rate / best.rate:.1%} of the fastest"
    text = (
        f"{speed(knee)[0]} {tuning.unit}/s{f' over {knee.ranks} ranks' * (knee.ranks > 1)}"
        f"{taken * bool(knee.memory_bytes)}: {'the fastest setting measured' if knee is best else standing}."
    )
    masked = MASK in for_the_shell(tuning.words)
    notes = [*tuning.notes(), *[f"Secrets in the command are shown as {MASK}."] * masked]
    return [
        *labelled([("★ ", "good")], printable(f"Use {tuning.space.label(knee.setting)}"), width, "bold"),
        *labelled([("  ", "")], text, width),
        *(line for note in notes for line in labelled([("  Note: ", "warning")], note, width)),
    ]


def tune_text(tuning: Tuning, width: int) -> list[Line]:
    """The recommended command is to follow it."""
    width, verdict = min(width, PROSE_WIDTH), tuning.verdict
    about = f"{units.count(len(tuning.trials), 'trial')} in {units.duration(tuning.seconds)}"
    return stack(
        [rule("Trials", width, about), *_trials(tuning, width)],
        tune_plot(tuning, width, PLOT_ROWS) if verdict else [],
        _recommendation(tuning, verdict, width) if verdict else [],
    ).lines


def _trial_json(tuning: Tuning, trial: Trial) -> dict[str, Any]:
    values, rates = tuning.space.values(trial.setting), trial.throughput if trial.rate else None
    figures = rates and {name: significant(rate) for name, rate in rates._asdict().items()}
    return {
        "values": {name: int(value) if _is_whole(value) else value for name, value in values.items()},
        "outcome": trial.outcome,
        "cause": trial.cause,
        "throughput": figures and figures | ({} if trial.has_range else {"low": None, "high": None}),
        "settled": trial.settled,
        "memory_bytes": trial.memory_bytes,
        "duration_s": round(trial.seconds, 1),
        "timed_steps": trial.steps,
        "ranks": trial.ranks or None,
        "probe": trial.facts and {name: getattr(trial.facts, name) for name in FACTS},
        "log_tail": list(trial.log_tail),
    }


def _is_whole(value: str) -> bool:
    return value.isascii() and value.isdecimal() and len(value) < 16 and str(int(value)) == value


def tune_json(tuning: Tuning) -> dict[str, Any]:
    verdict, recommendation = tuning.verdict, None
    if verdict:
        knee = _trial_json(tuning, verdict.knee)
        recommendation = {
            **{name: knee[name] for name in ("values", "throughput", "memory_bytes")},
            "batch_size": verdict.knee.setting.batch if tuning.space.batches else None,
            "of_best_pct": round(100 * verdict.knee.rate / verdict.best.rate, 1),
            "command": for_the_shell(tuning.command(verdict.knee)),
        }
    return {
        "schema": SCHEMA,
        **({"error": {"code": tuning.error.code, "message": str(tuning.error)}} if tuning.error else {}),
        "command": for_the_shell(tuning.words),
        "ended": tuning.ended,
        "duration_s": round(tuning.seconds, 1),
        "throughput_unit": f"{tuning.unit}_per_s",
        "memory_of": "host" if tuning.on_host else "gpu",
        "memory_limit_bytes": tuning.room.limit_bytes and int(tuning.room.limit_bytes),
        "recommendation": recommendation,
        "trials": [_trial_json(tuning, trial) for trial in tuning.trials],
        "notes": tuning.notes(),
    }
