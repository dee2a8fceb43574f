"""The result of `gputop bench` as text, with the verdict first, and the list of saved runs."""

from collections.abc import Sequence
from pathlib import Path

from gputop import units
from gputop.advisor.advice import Advice
from gputop.commands.bench.comparison import Comparison, SpeedChange
from gputop.commands.bench.json_result import BenchReport
from gputop.commands.bench.load import SustainedLoad
from gputop.commands.bench.results import TESTS, BenchResult, Measurement, SavedRun, format_value, start_and_end
from gputop.privacy.redact import printable
from gputop.render.advice import SYMBOLS
from gputop.render.lines import Line, section_title, stack, truncate, wrap_beside_label
from gputop.render.meters import bar
from gputop.render.table import text_table
from gputop.render.terminal import PROSE_WIDTH, fact_lines, note_lines
from gputop.when import date_and_time

FACT_CELLS = 7  # for labels such as "Power"
LABEL_CELLS, VALUE_CELLS, UNIT_CELLS, NOISE_CELLS = 17, 6, 7, 7
BAR_CELLS, PERCENT_CELLS, PEAK_CELLS, PUBLISHED_CELLS, CHANGE_CELLS = 9, 5, 9, 14, 12
MIN_WIDTH_FOR_BAR = 80
VERDICT_CELLS, VERSION_CELLS = 8, 12  # in the list of saved runs
_VERDICTS = {  # the words and style for each
    "healthy": ("● Healthy", "good"),
    "unjudged": ("○ Not judged", "heading"),
    "slow": ("▲ Slow", "warning"),
    "faulty": ("✖ Faulty", "critical"),
}
_SETUP_FORMATS = {
    "driver": "driver {}",
    "cuda": "CUDA {}",
    "torch": "torch {}",
    "torch_cuda": "torch's CUDA {}",
    "threads": "threads {}",
    "power_limit_w": "power limit {} W",
    "link": "PCIe {}",
    "host": "host {}",
}
_OUTCOME_STYLES = {"skipped": "dim", "failed": "warning"}  # the others are faults


def _format_setup_value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _percent_of(value: float, reference: float | None) -> str:
    return units.percent(100 * value / reference if reference else None)


def _time_to_the_minute(run: BenchResult) -> str:
    return date_and_time(run.time_s, run.utc_offset_s).rpartition(":")[0]


class _TestTable:
    """The table of tests. It has a column for the peak, the published figure or the last run only if there is any."""

    def __init__(self, report: BenchReport, width: int) -> None:
        self._report, self._width = report, width
        references = report.judgement.references.values()
        self._has_peaks = any(reference.peak for reference in references)
        self._has_published = any(reference.published for reference in references)
        self._has_bars = self._has_peaks and width >= MIN_WIDTH_FOR_BAR

    def lines(self) -> list[Line]:
        """Return the heading and a row for each test, except those that a CPU skips because they need a GPU."""
        run = self._report.run
        rows = [
            self._row(measurement)
            for measurement in run.measurements
            if not (run.on_cpu and TESTS[measurement.test].needs_gpu and measurement.outcome == "skipped")
        ]
        return [self._heading(), *rows] if rows else []

    def _heading(self) -> Line:
        text = "Test".ljust(LABEL_CELLS) + "Result".rjust(VALUE_CELLS) + "Noise".rjust(UNIT_CELLS + NOISE_CELLS)
        if self._has_peaks:
            text += "Of peak".rjust(2 + BAR_CELLS + PERCENT_CELLS if self._has_bars else PEAK_CELLS)
        if self._has_published:
            text += "Of published".rjust(PUBLISHED_CELLS)
        if self._report.comparison:
            text += "Since last".rjust(CHANGE_CELLS)
        return [(text, "dim")]

    def _row(self, measurement: Measurement) -> Line:
        """Return a test's row: its figures, or why it has none."""
        label = (measurement.label.ljust(LABEL_CELLS), "dim" if measurement.outcome == "skipped" else "")
        if measurement.values:
            return [label, *self._figures(measurement)]
        text = printable(f"{units.UNKNOWN:>{VALUE_CELLS}} {measurement.outcome}: {measurement.detail}")
        return [
            label,
            (truncate(text, self._width - LABEL_CELLS), _OUTCOME_STYLES.get(measurement.outcome, "critical")),
        ]

    def _figures(self, measurement: Measurement) -> Line:
        """Return a measured test's value and noise, its shares of the references, and its change since the last run."""
        test, value, judgement = measurement.test, measurement.value, self._report.judgement
        reference = judgement.references[test]
        style = "warning" if test in judgement.slow_tests else ""
        number, _, unit = format_value(test, value).partition(" ")
        line = [
            (number.rjust(VALUE_CELLS), style or "bold"),
            (f" {unit}".ljust(UNIT_CELLS), "dim"),
            (f"{measurement.noise:.1%}".rjust(NOISE_CELLS), "dim"),
        ]
        if self._has_bars:
            line += [("  ", ""), *bar(value, reference.peak, BAR_CELLS, style or "util")]
        if self._has_peaks:
            cells = PERCENT_CELLS if self._has_bars else PEAK_CELLS
            line.append((_percent_of(value, reference.peak).rjust(cells), style))
        if self._has_published:
            line.append((_percent_of(value, reference.published).rjust(PUBLISHED_CELLS), style))
        if comparison := self._report.comparison:
            text, change_style = _describe_change(comparison.tests.get(test))
            line.append((text.rjust(CHANGE_CELLS), change_style))
        return line


def _describe_change(change: SpeedChange | None) -> tuple[str, str]:
    """Return words such as "12% slower" or "same", and their style."""
    if change is None:
        return units.UNKNOWN, "dim"
    if not change.is_real:
        return "same", "dim"
    if change.gain > 0:
        return f"{change.gain:.0%} faster", "good"
    return f"{-change.gain:.0%} slower", "warning"


def _fact(label: str, text: str | None, width: int, style: str = "") -> list[Line]:
    """Return the text wrapped beside its label, or no lines if there is no text."""
    return fact_lines([(label, text or "")], FACT_CELLS, width, style)


def _power_and_heat(load: SustainedLoad) -> str:
    """Return the power and temperature under load, each with its distance from the card's limit."""
    power, heat = units.watts(load.power_w), units.number(load.temperature_c, " °C")
    if load.power_headroom_w is not None:
        power += f", {units.watts(load.power_headroom_w)} under its limit"
    if load.thermal_headroom_c is not None:
        heat += f", {units.number(load.thermal_headroom_c, ' °C')} under its throttling point"
    return f"{power}; {heat}"


def _clock_and_throttling(load: SustainedLoad) -> str:
    """Return the SM clock at the start and the end of the load, and each throttle reason's share of the time."""
    if not load.last_sm_clock_mhz:
        return units.UNKNOWN
    first, last = units.number(load.first_sm_clock_mhz), units.number(load.last_sm_clock_mhz)
    text = f"{first} MHz at the start, {last} at the end"
    reasons = []
    for name, pct in (load.throttle_pct or {}).items():
        remark = " (normal)" if name == "power_cap" else ""
        reasons.append(f"{name.replace('_', ' ')} {units.percent(pct)} of the time{remark}")
    return f"{text}; throttled by {', '.join(reasons)}" if reasons else text


def _sustained_lines(report: BenchReport, width: int) -> list[Line]:
    """Return the speed, power, heat and clock during the sustained test, as far as they are known."""
    lines = []
    if sustained := report.run.measured.get("sustained"):
        first, last = map(units.flops, start_and_end(sustained.values))
        text = f"{units.duration(sustained.seconds)} of {sustained.precision}: {first} at the start, {last} at the end"
        lines += _fact("Load", text, width)
    if load := report.device.load:
        lines += _fact("Power", _power_and_heat(load), width)
        lines += _fact("Clock", _clock_and_throttling(load), width)
    return lines


def _advice_lines(advice: Advice, width: int) -> list[Line]:
    """Return a piece of advice: its title, its evidence, and what to do."""
    lines = wrap_beside_label([(f"{SYMBOLS[advice.severity]} ", advice.severity)], advice.title, width, "bold")
    for index, evidence in enumerate(advice.evidence):
        lines += _fact("  Seen" if index == 0 else "", evidence, width)
    return [*lines, *_fact("  Do", advice.action, width), *_fact("", advice.paste, width, "code")]


def _describe_comparison(comparison: Comparison) -> str:
    """Return the earlier run's time, how many tests have changed since then, and what changed in the set-up."""
    gains = [change.gain for change in comparison.tests.values() if change.is_real]
    counts = []
    if slower := sum(gain < 0 for gain in gains):
        counts.append(f"{units.count(slower, 'test')} slower")
    if faster := sum(gain > 0 for gain in gains):
        counts.append(f"{units.count(faster, 'test')} faster")
    setup_changes = "; ".join(
        _SETUP_FORMATS[name].format(f"{_format_setup_value(old)} → {_format_setup_value(new)}")
        for name, (old, new) in comparison.setup.items()
    )
    speed = " and ".join(counts) or "no difference"
    setup = f"Changed: {setup_changes}." if setup_changes else "Same set-up."
    return f"{_time_to_the_minute(comparison.baseline)}: {speed} beyond the noise. {setup}"


def _describe_versions(run: BenchResult) -> str:
    """Return words such as "driver 570.86, CUDA 12.8, torch 2.7.0, PCIe gen 5 x16"."""
    names = ("driver", "cuda", "torch", "threads", "link")
    return ", ".join(_SETUP_FORMATS[name].format(run.setup[name]) for name in names if run.setup.get(name))


def bench_text(report: BenchReport, width: int) -> list[Line]:
    """Return the whole report. The verdict also ends it, since on a small terminal the top may have scrolled away."""
    run, device, judgement, comparison, notes, saved_to = report
    width = min(width, PROSE_WIDTH)
    verdict, style = _VERDICTS[judgement.verdict]
    title = run.name if device.gpu is None else f"GPU {device.gpu.device.index}: {run.name}"
    reasons = wrap_beside_label([(f"{verdict}  ", f"bold {style}")], printable(" ".join(judgement.reasons)), width)
    details = [
        *_sustained_lines(report, width),
        *_fact("With", _describe_versions(run), width),
        *_fact("Since", _describe_comparison(comparison) if comparison else None, width),
        *_fact("", report.credit, width, "dim"),
        *note_lines([*judgement.remarks, *map(printable, notes)], width),
        section_title(verdict, width, "saved; --history lists the runs" if saved_to else "not saved", style),
    ]
    advice_sections = [_advice_lines(advice, width) for advice in judgement.advice]
    return stack(
        [section_title(title, width), *reasons], *advice_sections, _TestTable(report, width).lines(), details
    ).lines


def _history_row(saved: SavedRun) -> list[str]:
    """Return a saved run's time, verdict, driver and torch versions, and its sustained and memory speeds."""
    run = saved.run
    row = [_time_to_the_minute(run), "shared" if run.shared else truncate(printable(saved.verdict), VERDICT_CELLS)]
    for name in ("driver", "torch"):
        row.append(truncate(_format_setup_value(run.setup.get(name) or units.UNKNOWN), VERSION_CELLS))
    for test in ("sustained", "memory"):
        row.append(format_value(test, run.measured[test].value) if test in run.measured else units.UNKNOWN)
    return row


def history_text(saved_runs: Sequence[SavedRun], notes: list[str], folder: Path, width: int) -> list[Line]:
    """Return a table of saved runs for each device, and the folder that they are in."""
    width = min(width, PROSE_WIDTH)
    headings = ("When", "Verdict", "Driver", "torch", "Sustained", "Memory")
    device_names = {saved.run.device_id: saved.run.name for saved in saved_runs}
    tables = []
    for device_id, name in device_names.items():
        rows = [_history_row(saved) for saved in saved_runs if saved.run.device_id == device_id]
        tables.append([section_title(name, width, device_id), *text_table(headings, rows, left=4)])
    where = "The runs are in" if saved_runs else "No run is saved yet. `gputop bench` keeps them in"
    folder_line = [(printable(f"{where} {folder}"), "dim")]
    return stack(*tables, [folder_line], note_lines([*map(printable, notes)], width)).lines
