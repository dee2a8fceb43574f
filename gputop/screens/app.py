"""The monitor: keys and the mouse in, frames out."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from textual import events
from textual.app import App, ComposeResult

from gputop import units
from gputop.advisor.advice import Advice
from gputop.advisor.session.marks import Mark
from gputop.advisor.session.session import Session
from gputop.collectors.jobs import control
from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.render.advice import in_focus
from gputop.render.lines import Block
from gputop.render.pages import draw_screen
from gputop.render.palette import Appearance
from gputop.render.view import PageName, Row, View
from gputop.screens.canvas import Canvas
from gputop.screens.feeds import Feed
from gputop.screens.navigation import Navigation
from gputop.screens.terminal import resume_only_with_a_terminal

if TYPE_CHECKING:
    from gputop.recording.playback.player import Player

MESSAGE_S = 8
FAR = 10**6
WHEEL_LINES = 3


class Monitor(App[None], inherit_bindings=False):
    CSS_PATH = "gputop.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    TITLE = "gputop"
    REMOTE: str | None = None  # why no process may be touched, if they are not this machine's

    def __init__(self, feed: Feed[Any], view: View, look: Appearance) -> None:
        super().__init__(ansi_color=True)
        self.feed, self.view = feed, view
        self.canvas = Canvas(look, self.console.color_system)
        self.saved: list[Path] = []
        self._navigation = Navigation(view)
        self._replay = None
        if hasattr(feed, "seek"):
            from gputop.screens.replay import Replay

            self._replay = Replay(cast("Player[Any]", feed), view, self._navigation, self._say, lambda: self.session)
        self._keys = self._common_keys() | (self._replay.keys() if self._replay else {})
        self._notes_shown: set[str] = set()
        self._message_until = 0.0

    @property
    def session(self) -> Session:
        return cast(Session, self.feed.session)

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        resume_only_with_a_terminal()
        self.run_worker(self._play())

    async def _play(self) -> None:
        await self.feed.play(self.tick)
        self.exit()

    def tick(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        view = self.view
        if not self.feed.session.samples:
            return
        if notes := [note for note in self.feed.notes if note not in self._notes_shown]:
            self._notes_shown.update(notes)
            self._say(" ".join(notes), "warning")
        if time.monotonic() > self._message_until:
            view.message = None
        if self._replay:
            view.playback = self._replay.playback()
        self.canvas.show(self._draw())

    def _draw(self) -> Block:
        self._navigation.keep_selection(self.session)
        return draw_screen(self.session, self.view, *self.size)

    def _say(self, text: str, role: str = "") -> None:
        self.view.message, self._message_until = (printable(text), role), time.monotonic() + MESSAGE_S

    def _common_keys(self) -> dict[str, Callable[[], object]]:
        go = self._navigation
        keys: dict[str, Callable[[], object]] = {
            "q Q": self.exit,
            "question_mark h f1": partial(go.show, "help"),
            "a": partial(go.show, "advice"),
            "w": partial(go.show, "choice"),
            "E": partial(go.show, "events"),
            "tab": partial(go.next_page, 1),
            "shift+tab": partial(go.next_page, -1),
            "enter": go.open,
            "escape": go.back,
            "up k": partial(self._move, -1),
            "down j": partial(self._move, 1),
            "pageup": lambda: self._move(-max(self.size.height // 2, 1)),
            "pagedown": lambda: self._move(max(self.size.height // 2, 1)),
            "home": partial(self._move, -FAR),
            "end": partial(self._move, FAR),
            "g": lambda: go.next_gpu(self.session, 1),
            "G": lambda: go.next_gpu(self.session, -1),
            "plus equals_sign": lambda: go.change_span(self.session, 1),
            "minus": lambda: go.change_span(self.session, -1),
            "slash": self._start_filter,
            "comma less_than_sign": partial(go.next_sort, -1),
            "full_stop greater_than_sign": partial(go.next_sort, 1),
            "r": lambda: go.sort_by(self.view.sort),
            "t": go.toggle_tree,
            "f": lambda: go.fold(self.view.selected),
            "space": lambda: go.tag(self.session),
            "e": self._show_environment,
            "s": lambda: self.run_worker(self._save()),
            "c": self._copy_action,
            "I": partial(self._ask_to_signal, "SIGINT"),
            "T": partial(self._ask_to_signal, "SIGTERM"),
            "K": partial(self._ask_to_signal, "SIGKILL"),
            "ctrl+z": self._suspend_job,
            "ctrl+l": self.canvas.painter.forget,
        }
        return {key: action for names, action in keys.items() for key in names.split()}

    async def on_event(self, event: events.Event) -> None:
        """There is one widget and no focus, so input is taken before Textual routes it."""
        if isinstance(event, events.Key):
            self._press(event.key, event.character)
        elif isinstance(event, events.Paste):
            if self.view.typing:
                self._navigation.type_filter("", event.text.strip())
        elif isinstance(event, events.MouseEvent):
            if not self._mouse(event):
                return
        elif isinstance(event, events.Compose):
            self.redraw()  # keys are being read by now, and the frame need not wait for Textual's layout
            await super().on_event(event)
            return
        else:
            await super().on_event(event)
            if not isinstance(event, events.Resize):
                return
            self.canvas.painter.forget()  # even at the same size: this is also how a suspended monitor comes back
        self.redraw()

    def _press(self, key: str, character: str | None = None) -> None:
        self.view.message = None
        if key == "ctrl+c":
            self.exit()
        elif self.view.typing:
            self._navigation.type_filter(key, character)
        elif self.view.page == "confirm" and key not in ("up", "down", "pageup", "pagedown"):
            self._answer(key == "y")
        elif key in self._keys:
            self._keys[key]()

    def _mouse(self, event: events.MouseEvent) -> bool:
        """Whether anything may have changed."""
        view, target = self.view, self.canvas.block.target_at(event.screen_x, event.screen_y)
        across = (event.screen_x - target.x + 0.5) / target.width if target else 0
        if isinstance(event, events.MouseMove):
            before, view.pointer = view.pointer, across if target and target.action == "graph" else None
            return view.pointer != before
        if isinstance(event, events.MouseScrollDown | events.MouseScrollUp):
            lines = 1 if view.page in ("overview", "choice", "events") else WHEEL_LINES
            self._move(lines if isinstance(event, events.MouseScrollDown) else -lines)
        elif isinstance(event, events.MouseDown) and target:
            self._click(target.action, target.argument, across, target.width)
        return True

    def _click(self, action: str, argument: object, across: float, width: int) -> None:
        go = self._navigation
        if action == "select" and argument == self.view.selected:
            go.open()
        elif action == "select":
            self.view.selected = cast(Row, argument)
        elif action == "option":
            self.view.option = str(argument)
        elif action == "fold_row":
            go.fold(cast(Row, argument))
        elif action == "sort_by":
            go.sort_by(str(argument))
        elif action == "show":
            go.show(cast(PageName, argument))
        elif action == "press":
            self._press(str(argument))
        elif action == "timeline" and self._replay:
            self._replay.click(across, width)
        elif action == "mark" and argument == self.view.mark:
            self._press("enter")
        elif action == "mark":
            self.view.mark = cast(Mark, argument)

    def _suspend_job(self) -> None:
        """As the terminal would: the whole process group, or a `make run` above would keep the shell waiting."""
        with self.suspend():
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            os.killpg(0, signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)

    def _move(self, steps: int) -> None:
        self._navigation.move(self.session, steps)

    def _start_filter(self) -> None:
        if self.view.page != "overview":
            self._navigation.show("overview")
        self.view.typing = True

    def _show_environment(self) -> None:
        process = self.view.process_of(self.session)
        self.view.environment = self.REMOTE or "Snapshots do not hold the environment."
        if process and not (self._replay or self.REMOTE):
            try:
                self.view.environment = control.read_environment(process) or "It is empty."
            except GputopError as error:
                self.view.environment = f"It cannot be read. {error}"
        self._navigation.show("environment")

    def _ask_to_signal(self, name: str) -> None:
        processes = self._navigation.processes_to_signal(self.session)
        if self._replay:
            self._say("This is a recording: there is no process to signal.", "warning")
        elif self.REMOTE:
            self._say(self.REMOTE, "warning")
        elif self.view.readonly:
            self._say("Signals are off in read-only mode.", "warning")
        elif not processes:
            self._say("Select or tag a job first.", "warning")
        elif any(process.started_s is None for process in processes):
            self._say("That pid is the host's, and means nothing in this container.", "warning")
        else:
            self._navigation.show("confirm")
            self.view.signal = name, processes

    def _answer(self, confirmed: bool) -> None:
        name, processes = self.view.signal or ("", [])
        self._navigation.back()
        if not confirmed:
            return
        problems = []
        for process in reversed(processes):  # ranks first: they may end as soon as their launcher does
            try:
                control.send_signal(process, signal.Signals[name])
            except GputopError as error:
                problems.append(str(error))
        self.view.tagged = set()
        sent = f"Sent {name} to {units.count(len(processes) - len(problems), 'process')}."
        self._say(" ".join([sent, *problems[:2]]), "warning" if problems else "")

    def _copy_action(self) -> None:
        track = self.view.track_of(self.session)
        findings = in_focus(self.session, [track.index] if track else [])
        own = [f for f in findings if track and track.index in f.gpus and (f.advice.actionable or f.advice.paste)]
        self._copy(next((finding.advice for finding in own or findings if finding.advice.action), None))

    def _copy(self, advice: Advice | None) -> None:
        if advice and (text := advice.paste or advice.action):
            self.copy_to_clipboard(text)
            self._say(f"Sent to the terminal's clipboard: {text}")
        else:
            self._say("There is no action to copy.")

    async def _save(self) -> None:
        from gputop.recording.snapshot.export import new_snapshot_path

        self._say("Saving…")
        try:
            path = new_snapshot_path()
            saved = await asyncio.to_thread(self.feed.saver(), path)
        except GputopError as error:
            self._say(str(error), "warning")
        else:
            dropped = f" The first {units.duration(saved.dropped_s)} had to be dropped for lack of space (history_mb)."
            self._say(f"Saved {units.duration(saved.span_s)} to {path}" + dropped * bool(saved.dropped_s), "good")
            self.saved.append(path)
        self.redraw()
