"""Whole screens. Each page gives its subject, its GPUs and its body; the frame around them is drawn here."""

from gputop.advisor.session.session import Session
from gputop.render import chrome
from gputop.render.lines import Block, ends
from gputop.render.pages.advice import advice_page
from gputop.render.pages.events import events_page
from gputop.render.pages.gpu import gpu_page
from gputop.render.pages.help import help_page
from gputop.render.pages.job import confirm_page, environment_page, job_page
from gputop.render.pages.overview import overview_page
from gputop.render.pages.page import Page
from gputop.render.playback import partial_note, playback_bar
from gputop.render.verdict import verdict
from gputop.render.view import View


def _choice_page(session: Session, view: View, width: int, height: int) -> Page:
    from gputop.render.pages.choice import choice_page  # and the predictor, which a first frame does not wait for

    return choice_page(session, view, width, height)


PAGES = {
    "overview": overview_page,
    "gpu": gpu_page,
    "job": job_page,
    "advice": advice_page,
    "choice": _choice_page,
    "events": events_page,
    "environment": environment_page,
    "help": help_page,
    "confirm": confirm_page,
}
MARGIN = 1
ROOMY_FROM_ROWS = 16


def draw_screen(session: Session, view: View, width: int, height: int) -> Block:
    """Keeps the view's scroll position within the page."""
    width = max(width - 2 * MARGIN, 1)
    top = Block(chrome.banner(session, view, width))
    bottom = playback_bar(session, view.playback, width) if view.playback else Block()
    gap = height >= ROOMY_FROM_ROWS + 10 * bool(top.lines)
    room = max(height - len(top) - 2 - gap - len(bottom) - len(chrome.footer(view, width, False)), 0)
    page = PAGES[view.page](session, view, width, room)
    summary = ends(verdict(session, page.tracks), partial_note(session, view.playback), width)
    top.add([chrome.title(session, page.tracks, page.subject, width), summary, *[[]] * gap])
    scroll = 0
    if view.page != "overview":
        scroll = view.scroll = max(min(view.scroll, len(page.body) - room), 0)
    more_below = view.page != "overview" and scroll + room < len(page.body)
    screen = top.add(page.body.window(scroll, room)).add(bottom).add(chrome.footer(view, width, more_below))
    return framed(screen, height)


def framed(screen: Block, height: int) -> Block:
    return Block(
        [[(" " * MARGIN, ""), *line] for line in screen.lines[:height]],
        [target.moved(MARGIN, 0) for target in screen.targets],
    )
