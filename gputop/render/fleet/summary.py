"""A fleet in brief: its title, its verdict and the pane with its most urgent advice."""

from gputop import units
from gputop.advisor.accounting.billing import HOUR_S
from gputop.render import chrome
from gputop.render.advice import SYMBOLS
from gputop.render.chrome import TitleFigure
from gputop.render.fleet.figures import FleetTick, share
from gputop.render.fleet.notices import Notice
from gputop.render.fleet.view import FleetView
from gputop.render.lines import Block, Line, MouseTarget, left_and_right, section_title, width_of

FULL_CARD_ROWS = 7  # that a notice usually takes when none of its sentences is cut
MIN_CARD_ROWS = 3
MIN_SAMPLES_TO_EXPECT_ADVICE = 3  # with fewer, as for a single frame, no advice is on its way


def running_job_count(tick: FleetTick) -> int:
    """Return the number of jobs that are on a GPU now."""
    return sum(1 for job in tick.waste.jobs.values() if job.gpus)


def title(tick: FleetTick, width: int) -> Line:
    """Return the fleet's title: the hosts that answer, their GPUs, power and cost, and the time."""
    fleet = tick.fleet
    answering = [member for member in fleet.sessions.values() if member.is_answering]
    tracks = [track for member in answering for track in member.tracks]
    hosts = units.count(len(fleet.sessions), "host")
    if len(answering) < len(fleet.sessions):
        hosts = f"{len(answering)} of {hosts}"
    is_one_model = len({track.label for track in tracks}) == 1
    model = chrome.hardware_of(tracks) if is_one_model else ""
    figures = [
        TitleFigure(_total_power(chrome.powers_w(tracks)), "power", drop_order=3),
        TitleFigure(chrome.cost_of(tracks) if tick.waste.is_priced else "", "", drop_order=1),
        *chrome.time_figures(fleet.first.host, fleet.time_s, fleet.origin.clock_assumed),
    ]
    return chrome.title_line([(f"{hosts}  ", "bold"), (model or units.count(len(tracks), "GPU"), "")], figures, width)


def _total_power(powers_w: list[float | None]) -> str:
    """Return the sum of the known powers, or "" if there are none. A plus sign says that some are unknown."""
    if not any(powers_w):
        return ""
    total = units.watts(sum(filter(None, powers_w)))
    return f"{total}+" if None in powers_w else total


def verdict(tick: FleetTick, width: int) -> Line:
    """Return the status line for all the hosts. Their current waste stands at the right, as far as there is room."""
    now = tick.waste.whole.now
    rate: Line = [(f"waste {tick.rate(now)}", "bold")] if now.is_judged else []
    style, text = _verdict_text(tick, width - width_of(rate) - 3)  # less the symbol and two spaces
    line = [(f"{SYMBOLS.get(style, '●')} ", style), (text, style if style in ("critical", "warning") else "")]
    waste = [*rate, (f", {share(now)}", "dim")] if rate else []
    if width_of(line + waste) >= width:
        waste = rate
    return left_and_right(line, waste if width_of(waste) < width // 3 else [], width)


def _verdict_text(tick: FleetTick, width: int) -> tuple[str, str]:
    """Return the style and text of the status line: the most urgent problem, or else how the hosts are doing."""
    if tick.notices:
        most_urgent = tick.notices[0]
        is_connection_problem = most_urgent.finding is None
        if most_urgent.severity != "info" or is_connection_problem:
            return most_urgent.severity, most_urgent.within(width)
    now = tick.waste.whole.now
    if now.unjudged_s >= now.gpu_s / 2:  # half of the GPU time cannot yet be classed as useful or wasted
        if tick.fleet.first.samples < MIN_SAMPLES_TO_EXPECT_ADVICE:
            return "info", "Too little seen to advise on"
        return "info", "Watching: advice needs about 15 s of steady work"
    text = "No trouble"
    if jobs := running_job_count(tick):
        text += f" in {units.count(jobs, 'job')}"
    if idle_gpus := round(now.idle / HOUR_S):  # `now` is in GPU-seconds per hour
        text += f"; {units.count(idle_gpus, 'GPU')} idle"
    return "good", text


def filtered_notices(tick: FleetTick, view: FleetView) -> list[Notice]:
    """Return the problems whose text matches the user's filter.

    On the page with the heat map, a problem on any host that the filter leaves on the map is included too.
    """
    if not view.host_view.filter:
        return tick.notices
    hosts_on_map = set(view.orders.get("hosts", ())) if view.page == "hosts" else set()
    return [
        notice
        for notice in tick.notices
        if view.matches(notice.sentence) or any(member.name in hosts_on_map for member in notice.members)
    ]


def no_notices_line(tick: FleetTick) -> Line:
    """Return the line that says why a list of notices is empty."""
    return [("  No advice matches the filter." if tick.notices else "  Nothing to act on.", "dim")]


def advice_pane(tick: FleetTick, view: FleetView, width: int, height: int) -> Block:
    """Return the pane of the most urgent problems across the hosts.

    Each is shown in detail while that leaves a line for each of the next few. The rest get one line each.
    """
    notices = filtered_notices(tick, view)
    all_fit_in_full = len(notices) * FULL_CARD_ROWS <= height
    body, shown = Block(), 0
    for notice in notices:
        rows_left = height - 1 - len(body)  # less the pane's rule
        if rows_left < 1:
            break
        rows_for_later = min(len(notices) - shown - 1, max(height // 2, 2))
        lines = _largest_form(notice, width, rows_left, rows_for_later, all_fit_in_full)
        body.add(Block(lines, [MouseTarget(0, 0, width, len(lines), "notice", notice.key)]))
        shown += 1
    heading = section_title("Advice", width, f"{shown} of {len(notices)}" if shown < len(notices) else "")
    pane = Block([heading], [MouseTarget(0, 0, width, 1, "page", "notices")])
    pane.add(body if notices else [no_notices_line(tick)])
    rows_without_last_blank = len(pane) if pane.lines[-1] else len(pane) - 1
    return pane.window(0, min(rows_without_last_blank, height))


def _largest_form(notice: Notice, width: int, rows_left: int, rows_for_later: int, may_be_full: bool) -> list[Line]:
    """Draw a problem as fully as it fits in `rows_left`, with `rows_for_later` kept free for the next ones.

    The forms are the full text (only if `may_be_full`), one line for each of its parts, or a single line.
    """
    if notice.severity == "info" or rows_left - rows_for_later < MIN_CARD_ROWS:
        return [notice.line(width)]
    room = rows_left - rows_for_later - 1 if rows_for_later else rows_left  # the last one needs no blank line after it
    brief_settings_to_try = (False, True) if may_be_full else (True,)
    for brief in brief_settings_to_try:
        card = notice.lines(width, brief)
        if len(card) <= room:
            is_one_sentence = len(card) == 1 and notice.finding is None
            return card if is_one_sentence else [*card, []]
    return [notice.line(width)]
