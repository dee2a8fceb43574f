"""What a page is made of."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.chrome import hardware_of
from gputop.render.lines import Block, Line

SIDE_PANE_FROM = 138  # columns, inside the margins


class Page(NamedTuple):
    subject: Line
    tracks: Sequence[GpuTrack]
    body: Block


def host_page(session: Session, body: Block) -> Page:
    name = f"{session.host.name}  " if session.host.name else ""
    return Page([(name, "bold"), (hardware_of(session.tracks), "")], session.tracks, body)


def split(width: int) -> tuple[int, int]:
    """The widths of the main pane and of the one beside it, three columns apart."""
    side = min(max(width * 2 // 5, 62), 78)
    return width - side - 3, side
