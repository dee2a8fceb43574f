"""One GPU in full."""

from gputop.advisor.session.session import Session
from gputop.render.details import details
from gputop.render.graphs import graphs
from gputop.render.lines import Block, beside, stack
from gputop.render.pages.page import SIDE_PANE_FROM, Page, host_page, split
from gputop.render.peaks import peaks
from gputop.render.view import View

MIN_GRAPH_ROWS = 6


def gpu_page(session: Session, view: View, width: int, height: int) -> Page:
    track = view.track_of(session)
    if track is None:
        return host_page(session, Block())
    if width >= SIDE_PANE_FROM:
        main_width, side_width = split(width)
        side = stack(peaks([track], side_width), details(session, track, side_width))
        body = beside(graphs(session, view, [track], main_width, height - 1), main_width, side)
    else:
        below = stack(peaks([track], width), details(session, track, width))
        body = stack(graphs(session, view, [track], width, max(height - len(below) - 3, MIN_GRAPH_ROWS)), below)
    return Page([(f"GPU {track.index}  ", "bold"), (track.label, "")], [track], body)
