"""Bars that show how much of each of a card's capacities is in use."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.history import mean
from gputop.advisor.session.track import GpuTrack
from gputop.render.lines import Line, section_title
from gputop.render.meters import bar
from gputop.render.metrics import MEMORY, POWER, Metric

LABEL_WIDTH, VALUE_WIDTH = 14, 6
MIN_BAR_WIDTH, MAX_BAR_WIDTH = 4, 60


class CapacityBar(NamedTuple):
    """One line of the pane: a label, a bar from 0 to `peak`, the value, and a note that names the peak."""

    label: str
    value: float | None
    peak: float | None
    style: str
    value_text: str
    note: str

    def line(self, bar_width: int) -> Line:
        """Return the line, with a bar of `bar_width` cells."""
        return [
            (f" {self.label}".ljust(LABEL_WIDTH), ""),
            *bar(self.value, self.peak, bar_width, self.style),
            (self.value_text.rjust(VALUE_WIDTH), "bold"),
            (f"  {self.note}", "dim"),
        ]


def _mean_now(tracks: Sequence[GpuTrack], field: str) -> float | None:
    """Return the mean of one field of the GPUs' latest readings, over the GPUs that report it."""
    values = (getattr(track.gpu.reading, field, None) for track in tracks)
    return mean([value for value in values if value is not None])


def _peak_note(value: float | None, unit: str) -> str:
    """Write a figure from the card's data sheet as "peak 67 TFLOPS", or nothing if it is unknown."""
    return f"peak {value:,g} {unit}" if value else ""


def _tensor_peak_note(track: GpuTrack) -> str:
    """Write the peak of the card's tensor cores: in bf16 if they support it, and otherwise in fp16."""
    if track.card is None:
        return ""
    return _peak_note(track.card.bf16_tflops, "TFLOPS in bf16") or _peak_note(track.card.fp16_tflops, "TFLOPS in fp16")


def _activity_bars(tracks: Sequence[GpuTrack]) -> list[CapacityBar]:
    """Return a bar for the share of the time that each unit of the card was active."""
    card = tracks[0].card

    def percentage(label: str, field: str, note: str, style: str = "counter") -> CapacityBar:
        value = _mean_now(tracks, field)
        return CapacityBar(label, value, 100, style, units.percent(value), note)

    memory_traffic = percentage("Bandwidth", "dram_pct", _peak_note(card.bandwidth_gbs, "GB/s") if card else "")
    if memory_traffic.value is None:  # without counters, the driver's coarser figure stands in
        memory_traffic = percentage("Memory bus", "memory_bus_pct", "of the time")
    return [
        percentage("Utilization", "util_pct", "of the time", style="util"),
        percentage("SMs active", "sm_active_pct", f"of {card.sms}" if card and card.sms else ""),
        percentage("Tensor cores", "tensor_pct", _tensor_peak_note(tracks[0])),
        percentage("FP32 units", "fp32_pct", _peak_note(card.fp32_tflops, "TFLOPS") if card else ""),
        memory_traffic,
    ]


def _metric_bar(tracks: Sequence[GpuTrack], metric: Metric, label: str) -> CapacityBar:
    """Return the bar of memory or power, against the first GPU's limit."""
    value, peak = _mean_now(tracks, metric.field), metric.peak(tracks[0])
    note = f"of {metric.digits(peak)}{metric.unit}" if peak else metric.unit.strip()
    return CapacityBar(label, value, peak, metric.style, metric.digits(value), note)


def _no_counters_line(track: GpuTrack) -> Line:
    """Return the line that gives the card's peak TFLOPS and bandwidth when no profiling counters could be read."""
    figures = [_tensor_peak_note(track)]
    if track.card and track.card.bandwidth_gbs:
        figures.append(f"{track.card.bandwidth_gbs:,g} GB/s")
    return [(f" No counters were read; {', '.join(filter(None, figures))}", "dim")]


def peaks(tracks: Sequence[GpuTrack], width: int, title: str = "Against this card's peaks") -> list[Line]:
    """Return a titled pane with a bar for each of the GPUs' resources, such as tensor cores, memory and power.

    The bars show the mean over the GPUs. A profiling counter is the share of the time that a unit was active, so it is
    never converted into TFLOPS.
    """
    first = tracks[0]
    memory_label = "Reserved" if first.server else MEMORY.title  # an inference server takes its memory at start
    bars = [
        *_activity_bars(tracks),
        _metric_bar(tracks, MEMORY, memory_label),
        _metric_bar(tracks, POWER, POWER.title),
    ]
    room = width - LABEL_WIDTH - VALUE_WIDTH - max(len(f"  {capacity.note}") for capacity in bars)
    bar_width = min(max(room, MIN_BAR_WIDTH), MAX_BAR_WIDTH)
    lines = [capacity.line(bar_width) for capacity in bars if capacity.value is not None]
    if not lines:
        return []
    if first.card and _mean_now(tracks, "tensor_pct") is None:
        lines.append(_no_counters_line(first))
    gpus = first.label if len(tracks) == 1 else f"mean of {len(tracks)} × {first.label}"
    return [section_title(title, width, gpus), *lines]
