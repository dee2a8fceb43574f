"""The title above every page, and the keys below it."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from gputop import units
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.lines import Block, Line, Target, ends, fit, width_of
from gputop.render.view import View
from gputop.samples import Host

# What is shown, the key that a click presses, and the label. The last are dropped first, but help and quit stay.
_HINTS = {
    "overview": "Enter:enter:open a:a:advice w:w:which_GPU s:s:save /:slash:filter t:t:tree Tab:tab:next"
    " E:E:events ,.:full_stop:sort",
    "overview in a fleet": "Esc:escape:fleet Enter:enter:open a:a:advice w:w:which_GPU /:slash:filter t:t:tree"
    " Tab:tab:next E:E:events",
    "hosts": "Enter:enter:open m:m:metric ,.:full_stop:sort a:a:advice Tab:tab:jobs /:slash:filter s:s:save",
    "jobs": "Esc:escape:back Enter:enter:open ,.:full_stop:sort Tab:tab:users /:slash:filter s:s:save",
    "users": "Esc:escape:back Enter:enter:their_hosts ,.:full_stop:sort Tab:tab:advice /:slash:filter s:s:save",
    "notices": "Esc:escape:back ↑↓:down:select Enter:enter:open c:c:copy Tab:tab:hosts /:slash:filter s:s:save",
    "gpu": "Esc:escape:back a:a:advice g:g:GPU Enter:enter:job w:w:which_GPU +-:plus:span s:s:save Tab:tab:next",
    "job": "Esc:escape:back a:a:evidence c:c:copy e:e:environment w:w:which_GPU s:s:save +-:plus:span",
    "advice": "Esc:escape:back c:c:copy w:w:which_GPU ↑↓:down:scroll s:s:save Tab:tab:next",
    "choice": "Esc:escape:back ↑↓:down:select a:a:advice g:g:next_GPU s:s:save Tab:tab:next",
    "events": "Esc:escape:back ↑↓:down:select a:a:advice s:s:save",
    "events in a replay": "Esc:escape:back ↑↓:down:select Enter:enter:go_there a:a:advice s:s:save",
    "environment": "Esc:escape:back ↑↓:down:scroll",
    "help": "Esc:escape:back ↑↓:down:scroll",
}
_ALWAYS = "?:question_mark:help q:q:quit"
_CONFIRM = "y:y:send n:n:cancel"


def hardware_of(tracks: Sequence[GpuTrack]) -> str:
    return ", ".join(
        f"{n} × {label}" if n > 1 else label
        for label, n in Counter(t.label for t in tracks if t.card or t.gpu.device.name).items()
    )


def cost_of(tracks: Sequence[GpuTrack]) -> str:
    """Of all of them; a plus says that some have no price."""
    prices = [track.price for track in tracks if track.price]
    if not prices:
        return ""
    total = units.dollars(sum(price.usd_per_hour for price in prices)) + "+" * (len(prices) < len(tracks))
    return f"{total}/h" + " ~list" * any(price.is_list_price for price in prices)


def time_left(host: Host, time_s: float) -> str:
    """Of the Slurm job that is watched."""
    return "" if host.slurm_ends_s is None else f"{units.elapsed(host.slurm_ends_s - time_s)} left"


def title(session: Session, tracks: Sequence[GpuTrack], subject: Line, width: int) -> Line:
    left: Line = [("gputop", "brand"), ("  ", ""), *subject]
    load, host = session.load, session.host
    powers = [track.gpu.reading.power_w if track.gpu.reading else None for track in tracks]
    figures = [  # with the order in which they are dropped
        (7, host.driver and f"driver {host.driver}", "dim"),
        (6, load.cpu_pct is not None and f"CPU {units.percent(load.cpu_pct):>4}", "dim"),
        (
            5,
            load.memory_used_bytes
            and f"RAM {units.gib(load.memory_used_bytes)}/{units.gib(host.memory_total_bytes)} GiB",
            "dim",
        ),
        (3, bool(powers) and None not in powers and units.watts(sum(filter(None, powers))).rjust(6), "power"),
        (1, cost_of(tracks), ""),
        (0, time_left(host, session.time_s), ""),
        (4, not session.origin.clock_assumed and units.clock(session.time_s, host.utc_offset_s), "dim"),
    ]
    return with_figures(left, figures, width)


def with_figures(left: Line, figures: Sequence[tuple[int, object, str]], width: int) -> Line:
    """Each has the order in which it is dropped, its text if it has any, and its style."""
    shown = [(rank, f"   {text}", style) for rank, text, style in figures if text]
    while shown and min(width_of(left), width * 2 // 3) + 1 + sum(len(text) for _, text, _ in shown) > width:
        shown.remove(max(shown))
    return ends(left, [(text, style) for _, text, style in shown], width)


def banner(session: Session, view: View, width: int) -> list[Line]:
    if not session.origin.simulated:
        return []
    return [fit([(" SIMULATED ", "banner"), (" " + (view.banner or session.origin.about or ""), "dim")], width)]


def footer(view: View, width: int, more_below: bool, page: str | None = None) -> Block:
    """`page` is for a screen that is not the view's."""
    if view.typing:
        return Block(
            [
                ends(
                    [("Filter: ", "key"), (view.filter, "bold"), ("▏", "key")],
                    [("Enter keeps, Esc clears", "dim")],
                    width,
                )
            ]
        )
    if view.message:
        text, role = view.message
        return Block([[(text[start : start + width], role)] for start in range(0, len(text), max(width, 1))])
    place = " in a replay" * (view.page == "events" and view.playback is not None)
    place += " in a fleet" * (view.page == "overview" and view.in_fleet)
    return _hints(page or view.page + place, width, more_below)


@lru_cache(maxsize=8)
def _hints(page: str, width: int, more_below: bool) -> Block:
    hints, always = ([], _CONFIRM.split()) if page == "confirm" else (_HINTS[page].split(), _ALWAYS.split())
    more: Line = [("↓ more", "dim")] if more_below else []
    while (
        hints and sum(len(hint) - len(hint.split(":")[1]) + 2 for hint in hints + always) - 3 + 7 * more_below > width
    ):
        hints.pop()
    line: Line = []
    targets = []
    for shown, key, label in (hint.split(":") for hint in hints + always):
        line += [("   " if line else "", "")]
        targets.append(Target(width_of(line), 0, len(shown) + len(label) + 1, 1, "press", key))
        line += [(shown, "key"), (" " + label.replace("_", " "), "dim")]
    return Block([ends(line, more, width)], targets)
