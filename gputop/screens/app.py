"""The monitor's app. It feeds the pages, paints their frames, and has the actions that belong to no page."""

import asyncio
import os
import signal
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

from rich.console import COLOR_SYSTEMS, RenderableType
from textual.app import App, SystemCommand
from textual.binding import BindingType
from textual.command import CommandPalette
from textual.screen import Screen

from gputop import units
from gputop.errors import GputopError
from gputop.render.palette import Appearance
from gputop.render.view import View
from gputop.screens import replay
from gputop.screens.canvas import Canvas
from gputop.screens.feeds import Feed, LiveFeed
from gputop.screens.filter_prompt import FilterPrompt
from gputop.screens.keys import INTERRUPT_KEY, keys_by_help
from gputop.screens.navigation import Navigation, create_page
from gputop.screens.page import Page
from gputop.screens.page_list import FLEET_PAGES, HOST_PAGES
from gputop.screens.painter import Painter
from gputop.screens.state import MonitorState
from gputop.screens.terminal import resume_only_with_a_terminal

if TYPE_CHECKING:
    from gputop.recording.playback.player import Player
    from gputop.screens.fleet.state import RedrawLimiter

PALETTE_SENTENCE_WIDTH = 60  # the keys stand to the right of this, in a column of their own


class Monitor(App[None], inherit_bindings=False):
    """The monitor, for a host, a fleet or a replay of either."""

    CSS_PATH = "gputop.tcss"
    ALLOW_SELECT = False
    TITLE = "gputop"
    BINDINGS: ClassVar[list[BindingType]] = [INTERRUPT_KEY, *replay.REPLAY_KEYS]

    def __init__(self, feed: Feed[Any], view: View, appearance: Appearance) -> None:
        super().__init__(ansi_color=True)
        self.state = MonitorState(feed, view)
        self.saved_paths: list[Path] = []
        self._appearance = appearance
        self._painter = Painter(appearance, COLOR_SYSTEMS.get(self.console.color_system or ""))
        self._navigation = Navigation(self, self.state)
        self._first_page_name = FLEET_PAGES[0].name if self.state.fleet else f"host.{view.page}"
        self._notes_shown: set[str] = set()
        self._redraw_limiter: RedrawLimiter | None = None
        if self.state.fleet:
            from gputop.screens.fleet import state as fleet_state

            self._redraw_limiter = fleet_state.RedrawLimiter(self, self.state.fleet, self.redraw)

    # Starting

    def get_default_screen(self) -> Page:
        """Return the home page, which stays at the bottom of Textual's stack of screens.

        If it is a single host's, is shown first and already has data, paint it now. The user then sees a frame without
        waiting for Textual to parse styles and lay it out.
        """
        home: Page = create_page((FLEET_PAGES if self.state.fleet else HOST_PAGES)[0].name, self.state)
        if home.name == self._first_page_name and not self.state.fleet and self.state.session.samples:
            home.set_frame(home.draw(*self.size), self._appearance)
            self._send_changes(home)
        return home

    def on_mount(self) -> None:
        """Show the first page, and start taking data from the feed."""
        resume_only_with_a_terminal()
        self._navigation.open(self._first_page_name)
        self.redraw()
        self.run_worker(self._play_feed())

    async def _play_feed(self) -> None:
        """Redraw whenever the live source or the recording has new data, and exit when it ends."""
        await self.state.feed.play(self._redraw_limiter.request_redraw if self._redraw_limiter else self.redraw)
        self.exit()

    # Drawing

    @property
    def page(self) -> Page:
        """The page that the user sees. The filter's prompt or the command palette may be open above it."""
        return next(screen for screen in reversed(self.screen_stack) if isinstance(screen, Page))

    def redraw(self) -> None:
        """Draw the current page again, and show what changed."""
        if not self.state.feed.session.samples or not self.screen_stack:
            return
        self._show_new_notes()
        self._navigation.sync_with_hosts()
        page, top = self.page, self.screen
        prompt = top if isinstance(top, FilterPrompt) else None
        frame = page.draw(self.size.width, self.size.height, prompt)
        if isinstance(self.state.feed, LiveFeed):
            self.state.feed.open_job(page.opened_job_id)
        has_changed = frame.lines != page.frame.lines
        page.set_frame(frame, self._appearance)
        if isinstance(top, Canvas):  # gputop's own screens bypass Textual's rendering
            self._send_changes(page)
        elif has_changed:
            page.refresh()  # Textual draws it, behind the screen that is on top

    def _show_new_notes(self) -> None:
        """Show the data source's warnings in the footer, each only once."""
        if notes := [note for note in self.state.feed.notes if note not in self._notes_shown]:
            self._notes_shown.update(notes)
            self.state.show_message(" ".join(notes), "warning")

    def _send_changes(self, page: Page) -> None:
        """Write the cells of the page's frame that the terminal does not show yet.

        Textual would send each changed line from its left edge, and has no public way to send less.
        """
        if self.is_running and self._driver and (patch := self._painter.patch(page.frame.lines, self.size.width)):
            self._driver.write(patch)

    def _display(self, screen: Screen[Any], renderable: RenderableType | None) -> None:
        """Override Textual's screen update, so that gputop's own pages send only the cells that changed.

        Textual still draws any other screen, such as the command palette. That overwrites the terminal, so the painter
        must forget what it last sent.
        """
        if isinstance(screen, Canvas):
            self._send_changes(self.page)
        else:
            self._painter.forget()
            super()._display(screen, renderable)

    def on_canvas_changed(self) -> None:
        self.redraw()

    def on_resize(self) -> None:
        """Repaint once Textual has noted the new size. It also sends this event when a stopped monitor resumes."""
        self.call_next(self.action_repaint)

    # Bindings

    async def run_action(self, action: Any, default_namespace: Any = None, namespaces: Any = None) -> bool:
        """Run the action of a key or a palette command. Clear the footer's message first, and redraw afterwards."""
        had_message = self.state.message is not None
        self.state.clear_message()
        if self._redraw_limiter:
            self._redraw_limiter.note_key_press()
        was_handled = await super().run_action(action, default_namespace, namespaces)
        if was_handled or had_message:
            self.redraw()
        return was_handled

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Return whether one of the app's actions is available. If it is not, its key goes to the screen on top.

        Only Ctrl-C always works. The others need a page on top that allows them, and the replay actions work only while
        a recording is being played.
        """
        if action == "interrupt":
            return True
        if action.startswith("replay_") and self.state.player is None:
            return False
        return isinstance(self.screen, Page) and bool(self.screen.check_action(action, parameters))

    def get_system_commands(self, screen: Screen[Any]) -> Iterator[SystemCommand]:
        """Yield the command palette's commands: one for each binding that works now and has a help sentence."""
        page = self.page
        replay_bindings = list(replay.REPLAY_BINDINGS.values()) if self.state.player else []
        taken_keys = {self.COMMAND_PALETTE_BINDING, *(binding.key for binding in replay_bindings)}
        page_bindings = [binding for binding in page.enabled_bindings() if binding.key not in taken_keys]
        for owner, bindings in ((page, page_bindings), (self, replay_bindings)):
            action_of = {binding.tooltip: binding.action for binding in bindings}
            for sentence, keys in keys_by_help(bindings).items():
                title = self._appearance.text(f"{sentence:<{PALETTE_SENTENCE_WIDTH}} {keys}")
                yield SystemCommand(title, "", partial(self.run_action, action_of[sentence], owner))

    def action_command_palette(self) -> None:
        """Open Textual's command palette. Under `--ascii` it gets ASCII borders."""
        css_class = "ascii" if self._appearance.ascii else ""
        self.push_screen(CommandPalette(placeholder="Search for a command", classes=css_class))

    def action_interrupt(self) -> None:
        """Quit on Ctrl-C. Unlike `quit`, no screen can disable this action."""
        self.exit()

    def action_repaint(self) -> None:
        """Send the whole frame again, whatever the terminal is thought to show."""
        self._painter.forget()
        self.redraw()

    def action_suspend_to_shell(self) -> None:
        """Stop the whole process group, as the terminal would. A parent such as `make` would otherwise keep running."""
        with self.suspend():
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            os.killpg(0, signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)

    def action_save_snapshot(self) -> None:
        """Start saving a snapshot in the background."""
        self.state.show_message("Saving…")
        self.run_worker(self._save_snapshot())

    async def _save_snapshot(self) -> None:
        """Write the session to a new file in another thread, and report the outcome in the footer."""
        from gputop.recording.snapshot.export import new_snapshot_path

        try:
            path = new_snapshot_path()
            saved = await asyncio.to_thread(self.state.feed.saver(), path)
        except GputopError as error:
            self.state.show_message(str(error), "warning")
        else:
            text = f"Saved {units.duration(saved.span_s)} to {path}"
            if saved.dropped_s:
                text += f" The first {units.duration(saved.dropped_s)} did not fit; history_mb sets the limit."
            self.state.show_message(text, "good")
            self.saved_paths.append(path)
        self.redraw()

    # A replay's actions. `check_action` lets them run only when there is a player.

    @property
    def _player(self) -> "Player[Any]":
        return cast("Player[Any]", self.state.player)

    def action_replay_pause(self) -> None:
        self._player.toggle_pause()

    def action_replay_skip_seconds(self, seconds: float) -> None:
        """Seek forward by that many seconds, or back if they are negative."""
        self._player.seek(self._player.position_s + seconds)

    def action_replay_skip_share(self, share: float) -> None:
        """Seek forward by that share of the recording, or back if it is negative, and by at least a second."""
        seconds = max(abs(share) * self._player.length_s, 1)
        self.action_replay_skip_seconds(seconds if share > 0 else -seconds)

    def action_replay_seek_tenths(self, tenths: int) -> None:
        """Seek to that many tenths of the recording's length."""
        self._player.seek(self._player.length_s * tenths / 10)

    def action_replay_change_speed(self, steps: int) -> None:
        """Play faster by that many of the preset speeds, or slower if `steps` is negative."""
        self._player.change_speed(steps)

    def action_replay_next_event(self, step: int) -> None:
        """Go to the next event, or to the previous one with a step of -1."""
        replay.go_to_next_event(self.state, step)
