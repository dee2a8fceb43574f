"""Go from page to page. The way back is Textual's stack of screens, where a host's pages lie above the fleet's."""

from importlib import import_module
from typing import Any, cast

from textual.app import App
from textual.screen import Screen

from gputop.screens.page_list import FLEET_PAGES, HOST_PAGES, PageEntry
from gputop.screens.state import MonitorState


def page_class(name: str) -> type[Screen[None]]:
    """Import a page by its name in `page_list`, and return its class."""
    return cast("type[Screen[None]]", import_module(f"gputop.screens.{name}").PAGE)


def create_page(name: str, state: MonitorState, **arguments: object) -> Any:
    """Return a new instance of the named page. `arguments` are for a page whose constructor takes more."""
    return cast(Any, page_class(name))(state, name, **arguments)


def _is_in(pages: tuple[PageEntry, ...], name: str | None) -> bool:
    """Return whether one of the pages has that name."""
    return any(page.name == name for page in pages)


class Navigation:
    """Opens and closes the app's pages, which are named as in `page_list`."""

    def __init__(self, app: App[Any], state: MonitorState) -> None:
        self._app, self._state = app, state

    @property
    def _top_name(self) -> str | None:
        return self._app.screen.name

    def _is_open(self, name: str) -> bool:
        """Return whether the named page is anywhere on the stack of screens."""
        return any(screen.name == name for screen in self._app.screen_stack)

    def open(self, name: str, **arguments: object) -> None:
        """Open a page above the current one. If it is open further down, go back to it instead."""
        self._state.view.pointer = None
        if not self._is_open(name):
            self._app.push_screen(create_page(name, self._state, **arguments))
        while self._top_name != name:
            self._app.pop_screen()

    def toggle(self, name: str) -> None:
        """Open a page, or close it if it is the current one."""
        if self._top_name == name:
            self.back()
        else:
            self.open(name)

    def back(self) -> None:
        """Close the current page. Closing the last page of one host returns to the pages on all hosts, if any."""
        self._state.view.pointer = None
        was_on_host = _is_in(HOST_PAGES, self._top_name)
        if len(self._app.screen_stack) > 1:
            self._app.pop_screen()
        if self._state.fleet and was_on_host and _is_in(FLEET_PAGES, self._top_name):
            self._state.fleet.leave_host()

    def switch_to(self, name: str) -> None:
        """Open a page directly above its home page, so that Esc then leads home and not to the current page."""
        home = (HOST_PAGES if _is_in(HOST_PAGES, name) else FLEET_PAGES)[0].name
        if not self._is_open(home):  # a job's page was opened straight from the list of all hosts' jobs
            self._close_host_pages()
        self.open(home)
        self.open(name)

    def next_page(self, step: int) -> None:
        """Go to the next page in Tab's order, or to the previous one with a step of -1.

        From a page that Tab does not visit, such as the help, go to the home page.
        """
        pages = HOST_PAGES if _is_in(HOST_PAGES, self._top_name) else FLEET_PAGES
        order, current = [page.name for page in pages if page.tab], self._top_name
        self.switch_to(order[(order.index(current) + step) % len(order)] if current in order else order[0])

    def sync_with_hosts(self) -> None:
        """When watching remote hosts, show one host's pages if the user opened it or it is the only one.

        Otherwise show the pages on all the hosts. This runs before each frame, since hosts come and go.
        """
        fleet = self._state.fleet
        if fleet is None:
            return
        if not fleet.shows_one_host:
            self._close_host_pages()
        elif _is_in(FLEET_PAGES, self._top_name):
            self.open(HOST_PAGES[0].name)

    def _close_host_pages(self) -> None:
        """Close the host's pages on top of the stack, which uncovers the fleet's."""
        while _is_in(HOST_PAGES, self._top_name):
            self._app.pop_screen()
