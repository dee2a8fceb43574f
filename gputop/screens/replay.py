"""The keys and clicks that only a replay has."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from gputop import units
from gputop.advisor.session.marks import Mark
from gputop.advisor.session.session import Session
from gputop.recording.playback.player import Player
from gputop.render.lines import cut
from gputop.render.pages.events import selected_mark
from gputop.render.playback import symbol, time_of
from gputop.render.view import Playback, Row, View
from gputop.screens.navigation import Navigation

LONGEST_TEXT = 110  # two lines of a small terminal


class Replay:
    def __init__(
        self,
        player: Player[Any],
        view: View,
        navigation: Navigation,
        say: Callable[[str, str], None],
        shown: Callable[[], Session],
    ) -> None:
        self._shown = shown
        self._player, self._view, self._navigation, self._say = player, view, navigation, say

    def playback(self) -> Playback:
        player = self._player
        state: Literal["playing", "paused", "seeking", "ended"] = (
            "seeking" if player.seeking else "ended" if player.ended else "paused" if player.paused else "playing"
        )
        return Playback(
            player.position_s, player.length_s, player.speed, state, player.began_s, player.marks, player.surveyed_share
        )

    def keys(self) -> dict[str, Callable[[], object]]:
        player = self._player
        return {
            "p": player.toggle_pause,
            "space": player.toggle_pause,
            "left": lambda: player.seek(player.position_s - max(player.length_s / 20, 1)),
            "right": lambda: player.seek(player.position_s + max(player.length_s / 20, 1)),
            "shift+left": lambda: player.seek(player.position_s - 10),
            "shift+right": lambda: player.seek(player.position_s + 10),
            "left_square_bracket": partial(player.change_speed, -1),
            "right_square_bracket": partial(player.change_speed, 1),
            "n": partial(self._step, 1),
            "N": partial(self._step, -1),
            "enter": self._open,
            **{str(tenth): partial(player.seek, player.length_s * tenth / 10) for tenth in range(10)},
        }

    def click(self, across: float, width: int) -> None:
        """On the bar, which is that many cells wide."""
        if mark := self._player.mark_at(across, 0.5 / width):
            self._go_to(mark)
        else:
            self._player.seek(across * self._player.length_s)

    def _step(self, step: int) -> None:
        share = self._player.surveyed_share
        if mark := self._player.mark_after(step):
            self._go_to(mark)
        else:
            searched = f" in the {units.percent(100 * share)} that has been searched so far" * (share < 1)
            self._say(f"There is no {'later' if step > 0 else 'earlier'} event{searched}.", "")

    def _open(self) -> None:
        player = self._player
        if self._view.page == "events" and player.marks:
            self._go_to(player.marks[selected_mark(player.marks, self._shown(), self._view)])
            self._navigation.back()
        else:
            self._navigation.open()

    def _go_to(self, mark: Mark) -> None:
        player = self._player
        player.go_to(mark)
        self._view.mark = mark
        if mark.gpus:
            self._view.selected = Row(gpu=mark.gpus[0])
        place = f"{player.marks.index(mark) + 1} of {len(player.marks)}"
        time = time_of(mark.time_s, self._shown(), self.playback()).strip()
        role = mark.severity if mark.severity != "info" else ""
        self._say(f"{symbol(mark)[0]} {time}, event {place}: {cut(mark.text, LONGEST_TEXT)}", role)
