"""The monitor on several hosts. A host that is opened is shown by the pages of one machine."""

import time
from collections.abc import Callable
from functools import partial
from typing import cast

from gputop.advisor.fleet.fleet import Fleet
from gputop.advisor.session.session import Session
from gputop.render.fleet import draw_fleet
from gputop.render.fleet.figures import Moment
from gputop.render.fleet.heat import METRICS
from gputop.render.fleet.notices import Notice
from gputop.render.fleet.tables import NO_JOB, NO_USER
from gputop.render.fleet.tiles import all_tiles
from gputop.render.fleet.view import SORTS, FleetPage, FleetView
from gputop.render.lines import Block
from gputop.render.palette import Appearance
from gputop.render.view import PageName, Row, View
from gputop.screens.app import Monitor
from gputop.screens.feeds import Feed

TAB_ORDER: tuple[FleetPage, ...] = ("hosts", "jobs", "users", "notices")
TICK_S, LARGE_TICK_S = 0.3, 1  # samples come all the time, and are drawn this often at most
KEY_TURN_S = 0.002  # between taking stock and drawing it
ANSWER_S, LONGEST_TICK_S = 0.1, 2  # a tick waits while a key's answer is painted, but not for a key that is held down
HELD_S = 4  # after a key or a click, for which no row moves
_SHARED_KEYS = "q Q s ctrl+z ctrl+l up k down j pageup pagedown home end"
_PAGE_OF = {"host": "hosts", "job": "jobs", "user": "users", "notice": "notices"}


class FleetMonitor(Monitor):
    CSS_PATH = "gputop.tcss"
    REMOTE = "Signals and the environment are for this machine only. Log in to that host."

    def __init__(self, feed: Feed[Fleet], view: View, look: Appearance) -> None:
        super().__init__(feed, view, look)
        self.fleet_view = FleetView(view)
        self.host: str | None = None  # that is open
        self._moment: Moment | None = None
        self._fleet_filter = ""
        self._entered_at: PageName = "overview"
        self._touched_at = self._pressed_at = self._ticked_at = 0.0
        self._is_tick_due = False
        self._host_keys, self._fleet_keys = self._keys | {"escape": self._leave_host}, self._keys_of_fleet()

    @property
    def fleet(self) -> Fleet:
        return cast(Fleet, self.feed.session)

    @property
    def session(self) -> Session:
        return self.fleet.sessions.get(self.host or "") or self.fleet.first

    @property
    def shows_fleet(self) -> bool:
        """One host alone is opened directly."""
        return len(self.fleet.sessions) > 1 and self.host not in self.fleet.sessions

    @property
    def moment(self) -> Moment:
        moment, fleet = self._moment, self.fleet
        if moment is None or moment.fleet is not fleet or len(moment.standings.hosts) != len(fleet.sessions):
            moment = self._moment = Moment.of(fleet, exactly=False)
        return moment

    def tick(self) -> None:
        """A change that comes too soon after the last is drawn late, and not lost."""
        if not self._is_tick_due:
            self._is_tick_due = True
            wait_s = self._ticked_at + (LARGE_TICK_S if self.fleet.is_large else TICK_S) - time.monotonic()
            self.set_timer(max(wait_s, 0.001), self._draw_tick)

    def _draw_tick(self) -> None:
        if time.monotonic() < min(self._pressed_at + ANSWER_S, self._ticked_at + LONGEST_TICK_S):
            self.set_timer(ANSWER_S, self._draw_tick)
            return
        self._is_tick_due, self._ticked_at, self._moment = False, time.monotonic(), None
        if self.shows_fleet:
            all_tiles(self.moment)
        self.set_timer(KEY_TURN_S, self.redraw)

    def _draw(self) -> Block:
        self.view.in_fleet = len(self.fleet.sessions) > 1
        if not self.shows_fleet:
            return super()._draw()
        self.fleet_view.is_held = time.monotonic() - self._touched_at < HELD_S
        return draw_fleet(self.moment, self.fleet_view, *self.size)

    def _keys_of_fleet(self) -> dict[str, Callable[[], object]]:
        keys: dict[str, Callable[[], object]] = {
            "question_mark h f1": partial(self._show, "help"),
            "a": partial(self._show, "notices"),
            "tab": partial(self._next_page, 1),
            "shift+tab": partial(self._next_page, -1),
            "escape": self._back,
            "left G": lambda: self._move(-self.fleet_view.column_rows * (self.fleet_view.page == "hosts")),
            "right g": lambda: self._move(self.fleet_view.column_rows * (self.fleet_view.page == "hosts")),
            "m": partial(self._next_metric, 1),
            "M": partial(self._next_metric, -1),
            "comma less_than_sign": partial(self._next_sort, -1),
            "full_stop greater_than_sign": partial(self._next_sort, 1),
            "slash": lambda: setattr(self.view, "typing", self.fleet_view.page != "help"),
            "c": self._copy_notice,
            "I T K e": partial(self._say, self.REMOTE or "", "warning"),
        }
        own = {key: action for names, action in keys.items() for key in names.split()}
        shared = {key: self._keys[key] for key in _SHARED_KEYS.split()}
        return shared | own | (self._replay.keys() if self._replay else {}) | {"enter": self._open}

    def _press(self, key: str, character: str | None = None) -> None:
        self._pressed_at = time.monotonic()
        self._keys = self._fleet_keys if self.shows_fleet else self._host_keys
        if self.view.typing and self.shows_fleet:
            self.fleet_view.orders.clear()
        super()._press(key, character)

    def _move(self, steps: int) -> None:
        view = self.fleet_view
        if not self.shows_fleet:
            super()._move(steps)
        elif view.page == "help":
            view.scrolls["help"] = view.scrolls.get("help", 0) + steps
        elif order := view.orders.get(view.page):
            self._select(view.page, order[min(max(view.position(view.page) + steps, 0), len(order) - 1)])

    def _select(self, page: FleetPage, key: str) -> None:
        self.fleet_view.page, self.fleet_view.selected[page], self._touched_at = page, key, time.monotonic()

    def _click(self, action: str, argument: object, across: float, width: int) -> None:
        view = self.fleet_view
        if action == "page":
            self._next_sort(1) if view.page == argument else self._show(cast(FleetPage, argument))
        elif action not in _PAGE_OF:
            super()._click(action, argument, across, width)
        elif view.is_marked(page := cast(FleetPage, _PAGE_OF[action]), str(argument)):
            self._open()
        else:
            self._select(page, str(argument))

    def _show(self, page: FleetPage) -> None:
        self.fleet_view.page = "hosts" if page == self.fleet_view.page else page

    def _back(self) -> None:
        if self.fleet_view.page == "hosts":
            self.view.filter = ""
            self._sort_afresh()
        self.fleet_view.page = "hosts"

    def _next_page(self, step: int) -> None:
        page = self.fleet_view.page
        self.fleet_view.page = TAB_ORDER[(TAB_ORDER.index(page) + step) % len(TAB_ORDER)] if page != "help" else "hosts"

    def _next_metric(self, step: int) -> None:
        self.fleet_view.metric = (self.fleet_view.metric + step) % len(METRICS)

    def _next_sort(self, step: int) -> None:
        view = self.fleet_view
        if names := SORTS.get(view.page):
            view.sorts[view.page] = names[(names.index(view.sorts[view.page]) + step) % len(names)]
            self._sort_afresh()

    def _sort_afresh(self) -> None:
        self.fleet_view.orders.clear()
        self.fleet_view.selected.pop(self.fleet_view.page, None)

    def _notice(self) -> Notice | None:
        """The selected one, or on the map the selected host's first."""
        view, notices = self.fleet_view, self.moment.notices
        if view.page == "notices":
            return next((notice for notice in notices if notice.key == view.chosen("notices")), None)
        return next((n for n in notices if any(member.name == view.chosen("hosts") for member in n.members)), None)

    def _copy_notice(self) -> None:
        notice = self._notice()
        self._copy(notice.finding.advice if notice and notice.finding else None)

    def _open(self) -> None:
        view = self.fleet_view
        if (key := view.chosen(view.page)) is None:
            return
        self._select(view.page, key)
        if view.page == "hosts":
            self._enter_host(key, "overview", Row())
        elif view.page == "users":
            self.view.filter, view.page = {NO_JOB: "unused", NO_USER: ""}.get(key, key), "hosts"
            self._sort_afresh()
        elif view.page == "jobs" and (account := self.fleet.accounts.jobs.get(key)):
            finding = account.main_finding(self.moment.standings.jobs[key].now, current=True)
            host, job = max(reversed(account.parts), key=lambda part: bool(finding and finding.host == part[0]))
            is_kept = self.fleet.sessions[host].job(job) is not None
            self._enter_host(host, "job" if is_kept else "overview", Row(job=job) if is_kept else Row())
        elif notice := self._notice():
            gpus = notice.finding.gpus if notice.finding else ()
            self._enter_host(notice.members[0].name, "overview", Row(gpu=gpus[0]) if gpus else Row())

    def _enter_host(self, name: str, page: PageName, selected: Row) -> None:
        view, self.host, self._entered_at = self.view, name, page
        self._fleet_filter, view.filter = view.filter, ""
        view.page, view.selected, view.scroll, view.tagged, view.toggled = page, selected, 0, set(), set()

    def _leave_host(self) -> None:
        view = self.view
        is_narrowed = view.page == "overview" and bool(view.filter or view.tagged)
        if self.host is None or is_narrowed or view.page not in ("overview", self._entered_at):
            self._navigation.back()
        else:
            self.host, view.page, view.filter, self._touched_at = None, "overview", self._fleet_filter, time.monotonic()
