"""The subject of a host's title."""

from typing import NamedTuple

from gputop.advisor.session.session import Session
from gputop.render.chrome import host_name_and_gpus
from gputop.render.lines import Block, Line


class Page(NamedTuple):
    subject: Line


def host_page(session: Session, body: Block) -> Page:
    return Page(host_name_and_gpus(session))
