"""How much of the card a job uses: each bar ends at a peak, and names it."""

from collections.abc import Sequence

from gputop import units
from gputop.advisor.session.history import mean
from gputop.advisor.session.track import GpuTrack
from gputop.render.graphs import MEMORY, POWER
from gputop.render.lines import Line, rule
from gputop.render.meters import bar

LABEL_WIDTH, VALUE_WIDTH, MAX_BAR = 14, 6, 60


def peaks(tracks: Sequence[GpuTrack], width: int, title: str = "Against this card's peaks") -> list[Line]:
    """Counters are shares of the time that a unit was active. They are never turned into TFLOPS."""
    first, card = tracks[0], tracks[0].card

    def now(field: str) -> float | None:
        values = (getattr(track.gpu.reading, field, None) for track in tracks)
        return mean([value for value in values if value is not None])

    def peak(value: float | None, unit: str) -> str:
        return f"peak {value:,g} {unit}" if value else ""

    tensor = card and (peak(card.bf16_tflops, "TFLOPS in bf16") or peak(card.fp16_tflops, "TFLOPS in fp16"))
    bandwidth = peak(card and card.bandwidth_gbs, "GB/s")
    shares = [
        ("Utilization", "util_pct", "util", "of the time"),
        ("SMs active", "sm_active_pct", "counter", f"of {card.sms}" if card and card.sms else ""),
        ("Tensor cores", "tensor_pct", "counter", tensor or ""),
        ("FP32 units", "fp32_pct", "counter", peak(card and card.fp32_tflops, "TFLOPS")),
        ("Bandwidth", "dram_pct", "counter", bandwidth)
        if now("dram_pct") is not None
        else ("Memory bus", "memory_bus_pct", "counter", "of the time"),
    ]
    rows = [(label, now(field), 100.0, style, units.percent(now(field)), note) for label, field, style, note in shares]
    for metric in (MEMORY, POWER):
        value, top = now(metric.field), metric.peak(first)
        note = f"of {metric.digits(top)}{metric.unit}" if top else metric.unit.strip()
        label = "Reserved" if metric is MEMORY and first.server else metric.title
        rows.append((label, value, top or 0, metric.style, metric.digits(value), note))
    bar_width = min(max(width - LABEL_WIDTH - VALUE_WIDTH - max(len(row[-1]) for row in rows) - 2, 4), MAX_BAR)
    lines: list[Line] = [
        [
            (f" {label}".ljust(LABEL_WIDTH), ""),
            *bar(value, top, bar_width, style),
            (text.rjust(VALUE_WIDTH), "bold"),
            (f"  {note}", "dim"),
        ]
        for label, value, top, style, text, note in rows
        if value is not None
    ]
    if lines and card and now("tensor_pct") is None:
        lines.append(
            [(f" No counters were read; {', '.join(filter(None, (tensor, bandwidth.removeprefix('peak '))))}", "dim")]
        )
    note = first.label if len(tracks) == 1 else f"mean of {len(tracks)} × {first.label}"
    return [rule(title, width, note), *lines] if lines else []
