"""The prompt in which a filter is typed."""

from collections.abc import Callable
from typing import ClassVar

from textual import events
from textual.binding import BindingType

from gputop.render.lines import Block, Line, left_and_right
from gputop.render.view import View
from gputop.screens.canvas import Canvas
from gputop.screens.footer import HINT_GAP, Hint
from gputop.screens.keys import bind, bindings_by_key


class FilterPrompt(Canvas):
    """Replaces the footer of the page below it. Being a screen of its own, it keeps that page's keys from acting."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("enter,up,down", "keep", label="keep"),
        bind("escape", "cancel", label="clear"),
        bind("backspace", "delete_character"),
        bind("ctrl+u", "delete_all"),
    ]

    def __init__(self, view: View, on_change: Callable[[], None]) -> None:
        super().__init__()
        self._view, self._filter_changed = view, on_change

    def draw_footer(self, width: int) -> Block:
        """Return the filter as typed so far, with hints for the keys that end the typing."""
        keep, cancel = (Hint.of(bindings_by_key(FilterPrompt)[key]) for key in ("enter", "escape"))
        typed: Line = [("Filter: ", "key"), (self._view.filter, "bold"), ("▏", "key")]
        return Block([left_and_right(typed, [*keep.spans, (HINT_GAP, ""), *cancel.spans], width)])

    def _set_filter(self, text: str) -> None:
        """Change the filter, tell the page below, and show the result."""
        self._view.filter = text
        self._filter_changed()
        self.request_redraw()

    def _append(self, text: str | None) -> None:
        """Add text to the filter, unless it holds a control character."""
        if text and text.isprintable():
            self._set_filter(self._view.filter + text)

    def on_key(self, event: events.Key) -> None:
        """Add a typed character to the filter. Only keys with no binding arrive here."""
        self._append(event.character)

    def on_paste(self, event: events.Paste) -> None:
        self._append(event.text.strip())

    async def action_delete_character(self) -> None:
        """Delete the filter's last character, once all that was typed before has been added."""
        await self.handle_earlier_keys()
        self._set_filter(self._view.filter[:-1])

    async def action_delete_all(self) -> None:
        """Empty the filter, once all that was typed before has been added."""
        await self.handle_earlier_keys()
        self._set_filter("")

    async def action_keep(self) -> None:
        """Close the prompt, and leave the filter in force."""
        await self.handle_earlier_keys()
        self._close()

    async def action_cancel(self) -> None:
        """Close the prompt, and clear the filter."""
        await self.action_delete_all()
        self._close()

    def _close(self) -> None:
        """Close the prompt, unless it is closed already."""
        if self.is_active:
            self.app.pop_screen()

    def _pass_to_page(self, event: events.MouseEvent) -> None:
        """Keep the filter and close the prompt, so that the page below can answer a click or the wheel."""
        event.stop()
        self._close()
        self.app.screen.post_message(type(event).from_event(self.app.screen, event))

    on_mouse_down = on_mouse_scroll_down = on_mouse_scroll_up = _pass_to_page
