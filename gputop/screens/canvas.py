"""The base of the monitor's screens: it holds a frame that gputop drew, and has no widgets."""

import asyncio

from rich.segment import Segment
from textual.geometry import Region
from textual.message import Message
from textual.screen import Screen
from textual.strip import Strip

from gputop.render.lines import Block, fit_to_width
from gputop.render.palette import Appearance
from gputop.screens.painter import style_of


class Canvas(Screen[None], inherit_bindings=False):
    """A screen that is one frame of styled lines.

    The app's painter normally sends the frame to the terminal. Textual reads it from here only to draw it behind
    another screen, such as the command palette.
    """

    ALLOW_SELECT = False
    AUTO_FOCUS = ""

    class Changed(Message):
        """Asks the app for a new frame."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.frame, self._appearance = Block(), Appearance()

    def set_frame(self, frame: Block, appearance: Appearance) -> None:
        """Keep the latest frame and its colours, without sending anything to the terminal."""
        self.frame, self._appearance = frame, appearance

    def request_redraw(self) -> None:
        """Ask for a new frame. This is not needed after a binding's action, since the app then draws one anyway."""
        self.app.post_message(self.Changed())

    async def handle_earlier_keys(self) -> None:
        """Wait until this screen has handled the keys that were typed before the current one.

        Textual runs a priority binding at once, ahead of ordinary keys that are still in the screen's queue.
        """
        handled = asyncio.Event()
        if self.call_later(handled.set):
            await handled.wait()

    def render_line(self, y: int) -> Strip:
        """Return one line of the frame, for Textual."""
        appearance, width = self._appearance, self.app.size.width
        line = fit_to_width(self.frame.lines[y] if y < len(self.frame) else [], width)
        return Strip([Segment(appearance.text(text), style_of(appearance, roles)) for text, roles in line], width)

    def render_lines(self, crop: Region) -> list[Strip]:
        """Return part of the frame, for Textual. This bypasses its cache, which does not know when a frame changes."""
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]
