"""The result of `gputop bench` as text, the verdict first; and the list of saved runs."""

from collections.abc import Sequence
from pathlib import Path

from gputop import units
from gputop.advisor.advice import Advice
from gputop.commands.bench.change import Change, Comparison
from gputop.commands.bench.json_result import CREDIT, Result
from gputop.commands.bench.load import Load
from gputop.commands.bench.results import TESTS, BenchResult, Measurement
from gputop.commands.bench.verdict import quantity
from gputop.privacy.redact import printable
from gputop.render.advice import SYMBOLS
from gputop.render.lines import Line, cut, labelled, rule, stack
from gputop.render.meters import bar
from gputop.render.terminal import PROSE_WIDTH, fact_lines, note_lines, table
from gputop.when import date_and_time

FACT_CELLS, BAR_WIDTH, BAR_FROM_WIDTH = 7, 10, 80
LABEL_CELLS = 17
_VERDICTS = {
    "healthy": ("● Healthy", "good"),
    "unjudged": ("○ Not judged", "heading"),
    "slow": ("▲ Slow", "warning"),
    "faulty": ("✖ Faulty", "critical"),
}
_SETUP = {
    "driver": "driver {}",
    "cuda": "CUDA {}",
    "torch": "torch {}",
    "torch_cuda": "torch's CUDA {}",
    "threads": "threads {}",
    "power_limit_w": "power limit {} W",
    "link": "PCIe {}",
    "host": "host {}",
}
_OUTCOMES = {"skipped": "dim", "failed": "warning"}


def _plain(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _share(value: float, of: float | None) -> str:
    return units.percent(of and 100 * value / of)


def _change(change: Change | None) -> Line:
    if change is None:
        return [(f"{units.UNKNOWN:>12}", "dim")]
    if not change.is_real:
        return [(f"{'same':>12}", "dim")]
    return [
        (
            f"{abs(change.gain):.0%} {'faster' if change.gain > 0 else 'slower'}".rjust(12),
            "good" if change.gain > 0 else "warning",
        )
    ]


def _tests(result: Result, width: int) -> list[Line]:
    references, comparison = result.judgement.references, result.comparison
    peaks, published = (any(getattr(each, name) for each in references.values()) for name in ("peak", "published"))
    meter = BAR_WIDTH + 1 if peaks and width >= BAR_FROM_WIDTH else 0

    def row(each: Measurement) -> Line:
        label: Line = [(f"{each.label:<{LABEL_CELLS}}", "" if each.outcome != "skipped" else "dim")]
        if not each.values:
            text = printable(f"{units.UNKNOWN:>6} {each.outcome}: {each.detail}")
            return [*label, (cut(text, width - LABEL_CELLS), _OUTCOMES.get(each.outcome, "critical"))]
        reference, style = references[each.test], "warning" if each.test in result.judgement.slow_tests else ""
        number, _, unit = quantity(each.test, each.value).partition(" ")
        line = [*label, (f"{number:>6}", style or "bold"), (f" {unit:<6}", "dim"), (f"{each.noise:>7.1%}", "dim")]
        if meter:
            line += [("  ", ""), *bar(each.value, reference.peak, meter - 2, style or "util")]
        line += [(f"{_share(each.value, reference.peak):>{5 if meter else 9}}", style)] * peaks
        line += [(f"{_share(each.value, reference.published):>14}", style)] * published
        return line + (_change(comparison.tests.get(each.test)) if comparison else [])

    heading = f"{'Test':<{LABEL_CELLS}}{'Result':>6}{'Noise':>14}" + f"{'Of peak':>{meter + 5 if meter else 9}}" * peaks
    heading += f"{'Of published':>14}" * published + f"{'Since last':>12}" * bool(comparison)
    shown = [each for each in result.run.measurements if not (result.run.on_cpu and each.detail == "needs a GPU")]
    return [[(heading, "dim")], *map(row, shown)] if shown else []


def _part(label: str, text: str, width: int, style: str = "") -> list[Line]:
    return fact_lines([(label, text)], FACT_CELLS, width, style)


def _headroom(load: Load) -> dict[str, str]:
    power, heat = units.watts(load.power_w), units.number(load.temperature_c, " °C")
    if load.power_headroom_w is not None:
        power += f", {units.watts(load.power_headroom_w)} under its limit"
    if load.thermal_headroom_c is not None:
        heat += f", {units.number(load.thermal_headroom_c, ' °C')} under its slowdown"
    clock = f"{units.number(load.first_sm_clock_mhz)} MHz at first, {units.number(load.last_sm_clock_mhz)} at last"
    held = ", ".join(
        f"{name.replace('_', ' ')} {units.percent(pct)}" + " (normal)" * (name == "power_cap")
        for name, pct in (load.throttle_pct or {}).items()
    )
    return {
        "Power": f"{power}; heat {heat}",
        "Clock": (clock + f"; held by {held}" * bool(held)) if load.last_sm_clock_mhz else units.UNKNOWN,
    }


def _load(result: Result, width: int) -> list[Line]:
    sustained, load = result.run.measured.get("sustained"), result.subject.load
    parts = _headroom(load) if load else {}
    if sustained:
        first, last = map(units.flops, sustained.ends)
        parts = {
            "Load": f"{units.duration(sustained.seconds)} of {sustained.precision}: {first} at first, {last} at last"
        } | parts
    return fact_lines(parts.items(), FACT_CELLS, width)


def _advice(advice: Advice, width: int) -> list[Line]:
    return [
        *labelled([(f"{SYMBOLS[advice.severity]} ", advice.severity)], advice.title, width, "bold"),
        *(line for at, fact in enumerate(advice.evidence) for line in _part("" if at else "  Seen", fact, width)),
        *_part("  Do", advice.action or "", width),
        *_part("", advice.paste or "", width, "code"),
    ]


def _since(comparison: Comparison) -> str:
    changed = "; ".join(
        _SETUP[name].format(f"{_plain(old)} → {_plain(new)}") for name, (old, new) in comparison.setup.items()
    )
    real = sorted((change.gain, TESTS[test].label) for test, change in comparison.tests.items() if change.is_real)
    slower, faster = sum(gain < 0 for gain, _ in real), sum(gain > 0 for gain, _ in real)
    moved = " and ".join(
        f"{units.count(n, 'test')} {word}" for n, word in ((slower, "slower"), (faster, "faster")) if n
    )
    when = date_and_time(comparison.last.time_s, comparison.last.utc_offset_s)[:-3]
    return f"{when}: {moved or 'no difference'} beyond the noise. " + (
        f"Changed: {changed}." if changed else "Same set-up."
    )


def bench_text(result: Result, width: int) -> list[Line]:
    """The verdict also ends it, since on a small terminal the top may have scrolled away."""
    run, subject, judgement, comparison, notes, path = result
    width, (word, style) = min(width, PROSE_WIDTH), _VERDICTS[judgement.verdict]
    title = run.name if subject.gpu is None else f"GPU {subject.gpu.device.index}: {run.name}"
    shown = ("driver", "cuda", "torch", "threads", "link")
    versions = ", ".join(_SETUP[name].format(value) for name in shown if (value := run.setup.get(name)))
    reasons = labelled([(f"{word}  ", f"bold {style}")], printable(" ".join(judgement.reasons)), width)
    credit = CREDIT * any(each.published for each in judgement.references.values())
    about = [
        *_load(result, width),
        *_part("With", versions, width),
        *_part("Since", _since(comparison) if comparison else "", width),
        *_part("", credit, width, "dim"),
        *note_lines([*judgement.remarks, *map(printable, notes)], width),
        rule(word, width, "saved; --history lists the runs" if path else "not saved", style),
    ]
    advice = (_advice(each, width) for each in judgement.advice)
    return stack([rule(title, width), *reasons], *advice, _tests(result, width), about).lines


def _history_row(run: BenchResult, verdict: str) -> list[str]:
    measured = run.measured
    return [
        date_and_time(run.time_s, run.utc_offset_s)[:-3],
        "shared" if run.shared else cut(printable(verdict), 8),
        *(cut(_plain(run.setup.get(name) or units.UNKNOWN), 12) for name in ("driver", "torch")),
        *(
            quantity(test, measured[test].value) if test in measured else units.UNKNOWN
            for test in ("sustained", "memory")
        ),
    ]


def history_text(
    saved: Sequence[tuple[BenchResult, str, Path]], notes: list[str], folder: Path, width: int
) -> list[Line]:
    width, cards = min(width, PROSE_WIDTH), {run.key: run.name for run, _, _ in saved}
    headings = ("When", "Verdict", "Driver", "torch", "Sustained", "Memory")
    tables = [
        [
            rule(name, width, key),
            *table(headings, [_history_row(run, verdict) for run, verdict, _ in saved if run.key == key], left=4),
        ]
        for key, name in cards.items()
    ]
    where = "The runs are in" if saved else "No run is saved yet. `gputop bench` keeps them in"
    return stack(
        *tables, [[(printable(f"{where} {folder}"), "dim")]], note_lines([*map(printable, notes)], width)
    ).lines
