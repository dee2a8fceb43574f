"""Draw a page without running the app."""

from types import SimpleNamespace

from gputop.render.view import View
from gputop.screens.navigation import create_page
from gputop.screens.page_list import FLEET_PAGES, HOST_PAGES
from gputop.screens.state import MonitorState

HOST_PAGE_NAMES = [page.name.removeprefix("host.") for page in HOST_PAGES]
FLEET_PAGE_NAMES = [page.name.removeprefix("fleet.") for page in FLEET_PAGES]


def host_page(session, view):
    """Return the page that the view names."""
    return create_page(f"host.{view.page}", MonitorState(SimpleNamespace(session=session), view))


def draw_screen(session, view, width, height):
    return host_page(session, view).draw(width, height)


def draw_fleet(fleet, width, height, page="hosts"):
    return create_page(f"fleet.{page}", MonitorState(SimpleNamespace(session=fleet), View())).draw(width, height)
