"""What the fleet's pages share, and how often they are redrawn."""

import time
from collections.abc import Callable

from textual.app import App

from gputop.advisor.fleet.fleet import Fleet
from gputop.advisor.session.session import Session
from gputop.render.fleet.figures import FleetTick
from gputop.render.fleet.tiles import all_tiles
from gputop.render.fleet.view import FleetView
from gputop.render.view import Row, View
from gputop.screens.feeds import Feed

ROWS_FROZEN_S = 4  # after the user selects a row, no row moves for this long
REDRAW_EVERY_S, LARGE_FLEET_REDRAW_EVERY_S = 0.3, 1  # at most: samples from many hosts arrive all the time
REDRAW_DELAY_AFTER_KEY_S = 0.1  # so that the frame which answers the key is sent first
LONGEST_POSTPONEMENT_S = 2  # but a key that is held down does not stop the updates
PAUSE_FOR_KEYS_S = 0.002  # between computing the figures and drawing them, so that a waiting key is handled


class FleetState:
    """The fleet, its figures for the current frame, and the host that the user has opened."""

    def __init__(self, feed: Feed[Fleet], view: View) -> None:
        self._feed = feed
        self.view = FleetView(view)
        self._open_host: str | None = None
        self._tick: FleetTick | None = None
        self._fleet_filter = ""  # set aside while a host is open, which has a filter of its own
        self._selected_at_s = 0.0

    @property
    def fleet(self) -> Fleet:
        return self._feed.session

    @property
    def has_several_hosts(self) -> bool:
        return len(self.fleet.sessions) > 1

    @property
    def shows_one_host(self) -> bool:
        """Whether a host's pages should be shown: the user opened that host, or it is the only one."""
        return not self.has_several_hosts or self._open_host in self.fleet.sessions

    @property
    def host_session(self) -> Session:
        """The session of the open host, or else of the first one."""
        return self.fleet.sessions.get(self._open_host or "") or self.fleet.first

    @property
    def tick(self) -> FleetTick:
        """The hosts' wasted GPU time and list of problems.

        The result is cached until `refresh_figures` is called, a replay seeks (which replaces the fleet), or a new host
        appears.
        """
        tick, fleet = self._tick, self.fleet
        if tick is None or tick.fleet is not fleet or len(tick.waste.hosts) != len(fleet.sessions):
            tick = self._tick = FleetTick.of(fleet, exactly=False)
        return tick

    def refresh_figures(self) -> None:
        """Drop the cached figures, and compute them again now unless a single host's page is being shown."""
        self._tick = None
        if not self.shows_one_host:
            all_tiles(self.tick)  # called only to cache the heat map's data, the slowest part of a frame

    @property
    def user_is_choosing(self) -> bool:
        """Whether the user selected a row so recently that no row should move."""
        return time.monotonic() - self._selected_at_s < ROWS_FROZEN_S

    def select(self, page: str, key: str) -> None:
        """Select the row with that key on a page of the fleet, such as "hosts"."""
        self.view.selected[page] = key
        self._selected_at_s = time.monotonic()

    def enter_host(self, name: str, selected: Row) -> None:
        """Make that the open host, with a row selected and no filter, tags or unfolded jobs."""
        host_view = self.view.host_view
        self._open_host, self._fleet_filter = name, host_view.filter
        host_view.filter, host_view.selected, host_view.scroll = "", selected, 0
        host_view.tagged, host_view.toggled = set(), set()

    def leave_host(self) -> None:
        """Close the open host and restore the fleet's filter. The host's row stays in place for a while."""
        self._open_host, self.view.host_view.filter = None, self._fleet_filter
        self._selected_at_s = time.monotonic()


class RedrawLimiter:
    """Limits how often a fleet's new samples are drawn. One that comes too soon is drawn late, and is never lost."""

    def __init__(self, app: App[None], state: FleetState, redraw: Callable[[], None]) -> None:
        self._app, self._state, self._redraw = app, state, redraw
        self._is_scheduled = False
        self._drawn_at_s = self._key_pressed_at_s = 0.0

    def note_key_press(self) -> None:
        """Record that a key was just pressed, so that redraws for new data wait until it has been answered."""
        self._key_pressed_at_s = time.monotonic()

    def request_redraw(self) -> None:
        """Schedule a redraw for when the interval since the last one is over, unless one is scheduled already."""
        if self._is_scheduled:
            return
        self._is_scheduled = True
        interval_s = LARGE_FLEET_REDRAW_EVERY_S if self._state.fleet.is_large else REDRAW_EVERY_S
        wait_s = self._drawn_at_s + interval_s - time.monotonic()
        self._app.set_timer(max(wait_s, 0.001), self._redraw_unless_key_pressed)  # Textual needs a delay above 0

    def _redraw_unless_key_pressed(self) -> None:
        """Refresh the figures and redraw. Just after a key press, wait instead, though not for ever if it is held."""
        now_s = time.monotonic()
        if now_s < min(self._key_pressed_at_s + REDRAW_DELAY_AFTER_KEY_S, self._drawn_at_s + LONGEST_POSTPONEMENT_S):
            self._app.set_timer(REDRAW_DELAY_AFTER_KEY_S, self._redraw_unless_key_pressed)
            return
        self._is_scheduled, self._drawn_at_s = False, now_s
        self._state.refresh_figures()
        self._app.set_timer(PAUSE_FOR_KEYS_S, self._redraw)
