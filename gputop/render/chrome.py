"""The title line and the banner that stand above a page or a text frame."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.lines import Line, fit_to_width, left_and_right, width_of
from gputop.render.view import View
from gputop.samples import Host

FIGURE_GAP = "   "


class TitleFigure(NamedTuple):
    """One of the figures at the right of a title."""

    text: str  # empty if it is unknown
    style: str
    drop_order: int  # a narrow title drops the highest first


def hardware_of(tracks: Sequence[GpuTrack]) -> str:
    """Return the GPUs' models with their counts, such as "2 × A100, T4". GPUs of unknown model are left out."""
    counts = Counter(track.label for track in tracks if track.card or track.gpu.device.name)
    return ", ".join(f"{count} × {label}" if count > 1 else label for label, count in counts.items())


def host_name_and_gpus(session: Session) -> Line:
    """Return the subject of a title that is about a whole host."""
    name = f"{session.host.name}  " if session.host.name else ""
    return [(name, "bold"), (hardware_of(session.tracks), "")]


def cost_of(tracks: Sequence[GpuTrack]) -> str:
    """Return the GPUs' total price per hour, or "" if none has one. A plus sign says that some have no price."""
    prices = [track.price for track in tracks if track.price]
    if not prices:
        return ""
    total = units.dollars(sum(price.usd_per_hour for price in prices))
    if len(prices) < len(tracks):
        total += "+"
    return f"{total}/h ~list" if any(price.is_list_price for price in prices) else f"{total}/h"


def powers_w(tracks: Sequence[GpuTrack]) -> list[float | None]:
    """Return each GPU's current power, or None where it is unknown."""
    return [track.gpu.reading.power_w if track.gpu.reading else None for track in tracks]


def time_figures(host: Host, time_s: float, clock_assumed: bool) -> list[TitleFigure]:
    """Return the time that the watched Slurm job has left, and the time of day unless the log had no timestamps."""
    time_left = "" if host.slurm_ends_s is None else f"{units.elapsed(host.slurm_ends_s - time_s)} left"
    clock = "" if clock_assumed else units.clock(time_s, host.utc_offset_s)
    return [TitleFigure(time_left, "", drop_order=0), TitleFigure(clock, "dim", drop_order=4)]


def _host_figures(session: Session) -> list[TitleFigure]:
    """Return the driver's version, and the host's use of CPU and RAM."""
    load, host = session.load, session.host
    driver = f"driver {host.driver}" if host.driver else ""
    cpu = "" if load.cpu_pct is None else f"CPU {units.percent(load.cpu_pct):>4}"
    ram = f"RAM {units.gib(load.memory_used_bytes)}/{units.gib(host.memory_total_bytes)} GiB"
    return [
        TitleFigure(driver, "dim", drop_order=7),
        TitleFigure(cpu, "dim", drop_order=6),
        TitleFigure(ram if load.memory_used_bytes else "", "dim", drop_order=5),
    ]


def title(session: Session, tracks: Sequence[GpuTrack], subject: Line, width: int) -> Line:
    """Return a host's title: the subject, the host's load, the power and cost of `tracks`, and the time."""
    powers = powers_w(tracks)
    is_power_known = bool(powers) and None not in powers
    power = units.watts(sum(filter(None, powers))).rjust(6) if is_power_known else ""
    figures = [
        *_host_figures(session),
        TitleFigure(power, "power", drop_order=3),
        TitleFigure(cost_of(tracks), "", drop_order=1),
        *time_figures(session.host, session.time_s, session.origin.clock_assumed),
    ]
    return title_line(subject, figures, width)


def title_line(subject: Line, figures: Sequence[TitleFigure], width: int) -> Line:
    """Return "gputop" and the subject, with as many figures as fit. A long subject keeps two thirds of the width."""
    left: Line = [("gputop", "brand"), ("  ", ""), *subject]
    room = width - min(width_of(left), width * 2 // 3) - 1
    shown = [figure for figure in figures if figure.text]
    while shown and sum(len(FIGURE_GAP + figure.text) for figure in shown) > room:
        shown.remove(max(shown, key=lambda figure: figure.drop_order))
    return left_and_right(left, [(FIGURE_GAP + figure.text, figure.style) for figure in shown], width)


def banner(session: Session, view: View, width: int) -> list[Line]:
    """Return the line that marks simulated data. Real data gets none."""
    if not session.origin.simulated:
        return []
    description = view.banner or session.origin.about or ""
    return [fit_to_width([(" SIMULATED ", "banner"), (f" {description}", "dim")], width)]
