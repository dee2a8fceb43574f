"""Several hosts on one screen: the verdict, the heat map, waste by job and user, and the advice."""

from collections import Counter

from gputop import units
from gputop.advisor.accounting.waste import HOUR_S
from gputop.render import chrome
from gputop.render.advice import SYMBOLS
from gputop.render.fleet import help
from gputop.render.fleet.figures import Moment, share
from gputop.render.fleet.heat import heat_map
from gputop.render.fleet.notices import Notice
from gputop.render.fleet.tables import job_table, user_rows, user_table
from gputop.render.fleet.view import FleetView
from gputop.render.lines import Block, Line, Target, beside, ends, rule, stack, width_of, with_style
from gputop.render.pages import MARGIN, framed
from gputop.render.pages.advice import MAX_WIDTH
from gputop.render.pages.help import help_text
from gputop.render.pages.page import SIDE_PANE_FROM, split
from gputop.render.playback import playback_bar

WHOLE_CARD_ROWS = 7
BELOW_MAP_ROWS, BELOW_MAP_SHARE = 8, 0.3  # kept for the tables and the advice
USERS_WIDTH, WIDE_USERS_WIDTH, USERS_FROM = 24, 38, 76
ROOMY_FROM_ROWS = 30


def title(moment: Moment, width: int) -> Line:
    fleet = moment.fleet
    heard = [member for member in fleet.sessions.values() if member.is_heard]
    tracks, host = [track for member in heard for track in member.tracks], fleet.first.host
    hosts = f"{len(heard)} of " * (len(heard) < len(fleet.sessions)) + units.count(len(fleet.sessions), "host")
    cards = chrome.hardware_of(tracks) if len(Counter(t.label for t in tracks)) == 1 else ""
    powers = [track.gpu.reading.power_w if track.gpu.reading else None for track in tracks]
    figures = [
        (3, any(powers) and units.watts(sum(filter(None, powers))) + "+" * (None in powers), "power"),
        (1, moment.standings.is_priced and chrome.cost_of(tracks), ""),
        (0, chrome.time_left(host, fleet.time_s), ""),
        (4, not fleet.origin.clock_assumed and units.clock(fleet.time_s, host.utc_offset_s), "dim"),
    ]
    left = [("gputop", "brand"), (f"  {hosts}  ", "bold"), (cards or units.count(len(tracks), "GPU"), "")]
    return chrome.with_figures(left, figures, width)


def verdict(moment: Moment, width: int) -> Line:
    now, notices = moment.standings.whole.now, moment.notices
    aside: Line = [(f"waste {moment.rate(now)}", "bold"), (f", {share(now)}", "dim")] if now.is_judged else []
    if notices and (notices[0].severity != "info" or not notices[0].finding):
        role, text = str(notices[0].severity), notices[0].within(width - width_of(aside[:1]) - 3)
    elif now.unjudged_s >= now.gpu_s / 2:
        role, text = "info", "Watching: advice needs about 15 s of steady work"
        text = text if moment.fleet.first.samples > 2 else "Too little seen to advise on"
    else:
        running = sum(bool(job.gpus) for job in moment.standings.jobs.values())
        idle = round(now.idle / HOUR_S)
        role, text = "good", "No trouble" + f" in {units.count(running, 'job')}" * bool(running)
        text += f"; {units.count(idle, 'GPU')} idle" * bool(idle)
    line = [(f"{SYMBOLS.get(role, '●')} ", role), (text, role if role in ("critical", "warning") else "")]
    aside = aside[:1] if width_of(line + aside) >= width else aside
    return ends(line, aside if width_of(aside) < width // 3 else [], width)


def _in_view(moment: Moment, view: FleetView) -> list[Notice]:
    if not view.common.filter:
        return moment.notices
    shown = set(view.orders.get("hosts", ())) if view.page == "hosts" else ()
    return [n for n in moment.notices if view.matches(n.sentence) or any(m.name in shown for m in n.members)]


def advice_pane(moment: Moment, view: FleetView, width: int, height: int) -> Block:
    """Cards while there is room to name what comes after them, and then a line each."""
    notices, block, shown = _in_view(moment, view), Block([[]]), 0
    is_roomy = len(notices) * WHOLE_CARD_ROWS <= height  # then no sentence is cut
    for notice in notices[: height - 1]:
        room, after = height - len(block), min(len(notices) - shown - 1, max(height // 2, 2))
        has_card = room > after + 2 and notice.severity != "info"
        forms = ([*notice.lines(width, brief), []] for brief in (not is_roomy, True) if has_card)
        lines = next((form for form in forms if len(form) + after <= room + (not after)), [notice.line(width)])
        lines = lines[:-1] if len(lines) == 2 and not notice.finding else lines
        if room < 1:
            break
        block.targets.append(Target(0, len(block), width, len(lines), "notice", notice.key))
        block.add(lines)
        shown += 1
    block.lines[0] = rule("Advice", width, f"{shown} of {len(notices)}" * (shown < len(notices)))
    block.targets.append(Target(0, 0, width, 1, "page", "notices"))
    block.add([] if notices else [[("  Nothing to act on.", "dim")]])
    return block.window(0, min(len(block) - (not block.lines[-1]), height))


def _tables(moment: Moment, view: FleetView, width: int, height: int) -> Block:
    """Jobs, and beside them users if any is known."""
    if width < USERS_FROM or not any(moment.standings.users):
        return job_table(moment, view, width, height, ended_too=False)
    side = WIDE_USERS_WIDTH if width >= 110 else USERS_WIDTH
    jobs = job_table(moment, view, width - side - 2, height, ended_too=False)
    return beside(jobs, width - side - 2, user_table(moment, view, side, height), 2)


def _hosts(moment: Moment, view: FleetView, width: int, height: int) -> Block:
    kept = max(BELOW_MAP_ROWS, round(height * BELOW_MAP_SHARE)) if height >= 2 * BELOW_MAP_ROWS else 0
    heat, gap = heat_map(moment, view, width, height - kept), height >= ROOMY_FROM_ROWS
    room = height - len(heat) - gap
    running = sum(bool(job.gpus) for job in moment.standings.jobs.values())
    if room < BELOW_MAP_ROWS - 2:
        return heat.add(advice_pane(moment, view, width, room)) if room > 1 else heat
    if width >= SIDE_PANE_FROM:
        main, side = split(width)
        users = min(len(user_rows(moment)) + 2, max(room // 2 - 1, room - running - 3))
        left = job_table(moment, view, main, room - users - 1, ended_too=False)
        left = stack(left, user_table(moment, view, main, room - len(left) - 1))
        return stack(heat, beside(left, main, advice_pane(moment, view, side, room)))
    wanted = max(running, len(user_rows(moment)), 1) + 2
    tables = _tables(
        moment,
        view,
        width,
        min(wanted, room - gap - min(len(moment.notices) + 1, max(room // 2, 3)) - (not moment.notices)),
    )
    is_spaced = gap or room - len(tables) >= len(moment.notices) + 9
    advice = advice_pane(moment, view, width, room - len(tables) - is_spaced * (2 - gap))
    return stack(heat, tables, advice) if is_spaced else heat.add(tables).add(advice)


def _notices(moment: Moment, view: FleetView, width: int, height: int) -> Block:
    """Only those that are in sight are drawn."""
    by_key = {notice.key: notice for notice in _in_view(moment, view)}
    order, position = view.ordered("notices", list(by_key)), view.position("notices")
    width, top = min(width, MAX_WIDTH), max(min(view.scrolls.get("notices", 0), position), position - height // 2)
    cards = {key: by_key[key].lines(width) for key in order[top : position + height // 2]}
    while top < position and sum(len(cards[key]) + 1 for key in order[top : position + 1]) > height:
        top += 1
    view.scrolls["notices"] = top
    block = Block([rule("Advice", width, f"{position + 1} of {len(order)}" * bool(order))])
    for key in order[top : position + height // 2]:
        first, *rest = cards[key]
        block.targets.append(Target(0, len(block), width, len(rest) + 1, "notice", key))
        block.add([with_style(first, "selected") if view.is_marked("notices", key) else first, *rest, []])
    return block if order else block.add([[("  Nothing to act on.", "dim")]])


def _help(moment: Moment, view: FleetView, width: int, height: int) -> Block:
    text = help_text(help.KEYS, help.NOTES, width=width)
    top = view.scrolls["help"] = max(min(view.scrolls.get("help", 0), len(text) - height), 0)
    return text.window(top, len(text) - top)


PAGES = {"hosts": _hosts, "jobs": job_table, "users": user_table, "notices": _notices, "help": _help}


def draw_fleet(moment: Moment, view: FleetView, width: int, height: int) -> Block:
    width, first, common = max(width - 2 * MARGIN, 1), moment.fleet.first, view.common
    if (key := ("top", width)) not in moment.drawn:
        moment.drawn[key] = [*chrome.banner(first, common, width), title(moment, width), verdict(moment, width)]
    top = Block([*moment.drawn[key], *[[]] * (height >= ROOMY_FROM_ROWS)])
    bottom = playback_bar(first, common.playback, width) if common.playback else Block()
    room = max(height - len(top) - len(bottom) - len(chrome.footer(common, width, False, view.page)), 0)
    body = PAGES[view.page](moment, view, width, room)
    keys = chrome.footer(common, width, view.page == "help" and len(body) > room, view.page)
    return framed(top.add(body.window(0, room)).add(bottom).add(keys), height)
