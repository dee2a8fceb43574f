"""The base of every page: the keys that all of them have, the mouse, and the layout of a frame."""

from collections.abc import Callable
from typing import ClassVar

from textual import actions, events
from textual.binding import Binding, BindingType

from gputop.advisor.advice import Advice
from gputop.render.lines import Block, Line, MouseTarget
from gputop.screens import replay
from gputop.screens.canvas import Canvas
from gputop.screens.filter_prompt import FilterPrompt
from gputop.screens.footer import Hint, hint_line, message_lines
from gputop.screens.keys import GENERAL, MOVING, PAGES, bind, bindings_by_key
from gputop.screens.navigation import Navigation
from gputop.screens.state import MonitorState

MARGIN = 1  # blank columns at the left and at the right
MORE_ROWS_THAN_ANY_PAGE = 10**6
MIN_WIDTH_FOR_SIDE_PANE = 138  # in columns, inside the margins
PANE_GAP = 3
MIN_SIDE_PANE_WIDTH, MAX_SIDE_PANE_WIDTH = 62, 78


def pane_widths(width: int) -> tuple[int, int]:
    """Return the widths of the main pane and of the side pane, which takes about two fifths of the page."""
    side_width = min(max(width * 2 // 5, MIN_SIDE_PANE_WIDTH), MAX_SIDE_PANE_WIDTH)
    return width - side_width - PANE_GAP, side_width


def clamp_index(index: int, length: int) -> int:
    """Return the valid index that is nearest to `index`, in a list of that length."""
    return max(min(index, length - 1), 0)


def first_row_to_centre(position: int, shown_rows: int, length: int) -> int:
    """Return the first row of a list to show, so that the row at `position` is as near the middle as possible."""
    return max(min(position - shown_rows // 2, length - shown_rows), 0)


class Page(Canvas):
    """One page of the monitor: a header, a body, a replay's bar and a footer.

    A new page derives from `HostPage` or `FleetPage`, implements `draw_body`, and lists its own keys in `BINDINGS`.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("up,k", "move(-1)", "Move up", MOVING),
        bind("down,j", "move(1)", "Move down", MOVING, "move", "↑↓"),
        bind("pageup", "move_half_screen(-1)", "Move up by half a screen", MOVING),
        bind("pagedown", "move_half_screen(1)", "Move down by half a screen", MOVING),
        bind("home", f"move({-MORE_ROWS_THAN_ANY_PAGE})", "Go to the top", MOVING),
        bind("end", f"move({MORE_ROWS_THAN_ANY_PAGE})", "Go to the bottom", MOVING),
        bind("tab", "next_page(1)", "Go to the next page", PAGES, "next"),
        bind("shift+tab", "next_page(-1)", "Go to the previous page", PAGES),
        bind("escape", "back", "Go back", PAGES, "back"),
        bind("s", "app.save_snapshot", "Save a snapshot of the session in this folder", GENERAL, "save"),
        bind("c", "copy_advice", "Copy the advice's action to the clipboard, also over SSH", GENERAL, "copy"),
        bind("ctrl+p", "app.command_palette", "Search for a command by name", GENERAL, "commands"),
        bind("ctrl+l", "app.repaint", "Redraw the screen"),
        bind("ctrl+z", "app.suspend_to_shell", "Suspend gputop; fg resumes it"),
        bind("q,Q", "app.quit", "Quit", GENERAL, "quit"),
    ]
    FOOTER_KEYS: ClassVar[tuple[str, ...]] = ("escape", "down")  # a narrow footer drops the last ones first
    REQUIRED_FOOTER_KEYS: ClassVar[tuple[str, ...]] = ("question_mark", "q")  # come last, and are never dropped
    SCROLLS_BODY: ClassVar[bool] = True  # False for a page that fits its body to the height by itself
    WHEEL_ROWS: ClassVar[int] = 3  # moved by one step of the mouse wheel

    def __init__(self, state: MonitorState, name: str) -> None:
        super().__init__(name)
        self.state, self.view = state, state.view
        self.short_name = name.rpartition(".")[2]
        self._top_row = 0  # of the body, after scrolling

    @property
    def navigation(self) -> Navigation:
        return Navigation(self.app, self.state)

    # Drawing

    @property
    def opened_job_id(self) -> str | None:
        """The id of the job whose stacks the page shows, if any."""
        return None

    def prepare(self) -> None:
        """Bring the page's state up to date with the data. This runs before each frame is drawn."""

    def draw_header(self, width: int, terminal_height: int) -> list[Line]:
        """Return the lines above the body."""
        raise NotImplementedError

    def draw_body(self, width: int, height: int) -> Block:
        """Return the page's content. `height` rows are visible; a longer body scrolls."""
        raise NotImplementedError

    def draw(self, terminal_width: int, terminal_height: int, prompt: FilterPrompt | None = None) -> Block:
        """Return the whole frame. An open `prompt` takes the footer's place."""
        self.prepare()
        width = max(terminal_width - 2 * MARGIN, 1)
        frame = Block(self.draw_header(width, terminal_height))
        bar = replay.playback_bar(self.state, width)
        footer = self._draw_prompt_or_message(prompt, width)
        body_height = max(terminal_height - len(frame) - len(bar) - max(len(footer), 1), 0)
        body = self.draw_body(width, body_height)
        hidden_rows = max(len(body) - body_height, 0) if self.SCROLLS_BODY else 0
        self._top_row = max(min(self._top_row, hidden_rows), 0)
        if not footer:
            optional, required = self._hints(self.footer_keys()), self._hints(self.REQUIRED_FOOTER_KEYS)
            footer = hint_line(optional, required, width, has_more_below=self._top_row < hidden_rows)
        frame.add(body.window(self._top_row, body_height)).add(bar).add(footer)
        return _with_margin(frame, terminal_height)

    def _draw_prompt_or_message(self, prompt: FilterPrompt | None, width: int) -> Block:
        """Return what takes the place of the footer's hints. It is empty if nothing does."""
        if prompt is not None:
            return prompt.draw_footer(width)
        message = self.state.message
        return message_lines(message, width) if message else Block()

    def footer_keys(self) -> tuple[str, ...]:
        """Return the keys that the footer may show. Override this if they depend on the state."""
        return self.FOOTER_KEYS

    def _hints(self, keys: tuple[str, ...]) -> tuple[Hint, ...]:
        """Return the footer's hints for those of the keys that do something now."""
        bindings = (bindings_by_key(type(self))[key] for key in keys)
        return tuple(Hint.of(binding) for binding in bindings if self._is_enabled(binding))

    def enabled_bindings(self) -> list[Binding]:
        """Return the page's binding for each key that does something now."""
        return [binding for binding in bindings_by_key(type(self)).values() if self._is_enabled(binding)]

    def _is_enabled(self, binding: Binding) -> bool:
        """Return whether `check_action` allows the binding's action now."""
        _namespace, action, parameters = actions.parse(binding.action)
        return bool(self.check_action(action, parameters))

    # Keys

    def action_move(self, rows: int) -> None:
        """Scroll down by that many rows, or up. A page that has a selection overrides this to move it."""
        self._top_row += rows

    def action_move_half_screen(self, direction: int) -> None:
        """Move down by half the terminal's height, or up with a direction of -1."""
        self.action_move(direction * max(self.app.size.height // 2, 1))

    def action_next_page(self, step: int) -> None:
        self.navigation.next_page(step)

    def action_toggle_page(self, name: str) -> None:
        self.navigation.toggle(name)

    def action_back(self) -> None:
        self.navigation.back()

    def advice_to_copy(self) -> Advice | None:
        """Return the advice that matters most for the selection, if there is any."""
        raise NotImplementedError

    def action_copy_advice(self) -> None:
        """Copy the advice's code to the terminal's clipboard, or its sentence if it has no code."""
        advice = self.advice_to_copy()
        text = (advice.paste or advice.action) if advice else None
        if text:
            self.app.copy_to_clipboard(text)
            self.state.show_message(f"Sent to the terminal's clipboard: {text}")
        else:
            self.state.show_message("There is no action to copy.")

    def prompt_for_filter(self, on_change: Callable[[], None] = lambda: None) -> None:
        """Open the prompt that edits the view's filter. `on_change` is called after each edit."""
        self.app.push_screen(FilterPrompt(self.view, on_change))

    def on_key(self) -> None:
        """Dismiss the footer's message. Only keys with no binding arrive here."""
        if self.state.message:
            self.state.clear_message()
            self.request_redraw()

    # The mouse

    def handle_click(self, target: MouseTarget) -> None:
        """Act on a click. Here, a click on a key's hint presses that key. Subclasses add their own targets."""
        if target.action == "press":
            self.app.simulate_key(str(target.argument))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        """Act on the target under the mouse, if the last frame has one there."""
        target = self.frame.target_at(event.screen_x, event.screen_y)
        if target is None or not self.is_active:
            return
        if target.action == "timeline":
            replay.seek_to_click(self.state, _share_across(target, event), target.width)
        else:
            self.handle_click(target)
        self.request_redraw()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        """Note where on a graph the mouse points, so that the graphs show their values at that time."""
        target = self.frame.target_at(event.screen_x, event.screen_y)
        pointer = _share_across(target, event) if target and target.action == "graph" else None
        if pointer != self.view.pointer:
            self.view.pointer = pointer
            self.request_redraw()

    def on_mouse_scroll_down(self) -> None:
        self.action_move(self.WHEEL_ROWS)
        self.request_redraw()

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-self.WHEEL_ROWS)
        self.request_redraw()


def _share_across(target: MouseTarget, event: events.MouseEvent) -> float:
    """Return where the middle of the mouse's cell lies on a target: 0 is the left edge, and 1 the right."""
    return (event.screen_x - target.x + 0.5) / target.width


def _with_margin(frame: Block, height: int) -> Block:
    """Return the frame moved right by the margin, and cut to the terminal's height."""
    lines: list[Line] = [[(" " * MARGIN, ""), *line] for line in frame.lines[:height]]
    return Block(lines, [target.moved(MARGIN, 0) for target in frame.targets])
