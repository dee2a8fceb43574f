"""What all pages share: the data, the user's choices, and the message in the footer."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from gputop.advisor.session.marks import Mark
from gputop.advisor.session.session import Session
from gputop.privacy.redact import printable
from gputop.render.view import View
from gputop.screens.feeds import Feed

if TYPE_CHECKING:
    from gputop.recording.playback.player import Player
    from gputop.screens.fleet.state import FleetState

MESSAGE_S = 8  # how long a message stays, unless a key is pressed


class FooterMessage(NamedTuple):
    """Text that takes the footer's place for a while."""

    text: str
    role: str  # its style in the palette
    until_s: float  # on the monotonic clock


class MonitorState:
    """The state that outlives a page. What only one page needs is an attribute of that page."""

    def __init__(self, feed: Feed[Any], view: View) -> None:
        self.feed, self.view = feed, view
        # Only a recording's player can seek. `isinstance` would make the live monitor import its class.
        self.player = cast("Player[Any]", feed) if hasattr(feed, "seek") else None
        self.fleet: FleetState | None = None
        if not isinstance(feed.session, Session):
            from gputop.screens.fleet import state as fleet_state

            self.fleet = fleet_state.FleetState(feed, view)
        self.selected_mark: Mark | None = None  # on the events page; None follows the time
        self._message: FooterMessage | None = None

    @property
    def session(self) -> Session:
        """The data of the host that is shown. A replay replaces this object at each seek, so do not keep it."""
        return self.fleet.host_session if self.fleet else cast(Session, self.feed.session)

    @property
    def message(self) -> FooterMessage | None:
        """The message to show in the footer, unless its time is up."""
        return self._message if self._message and time.monotonic() <= self._message.until_s else None

    def show_message(self, text: str, role: str = "") -> None:
        """Show text in the footer for a while. `role` is its style in the palette, such as "warning"."""
        self._message = FooterMessage(printable(text), role, time.monotonic() + MESSAGE_S)

    def clear_message(self) -> None:
        self._message = None
