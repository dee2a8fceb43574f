"""Patches, as a terminal emulator shows them, against the same frame printed whole by Rich."""

import io
from itertools import islice

import pyte
import pytest
from rich.color import ColorSystem
from rich.console import Console
from rich.text import Text

from gputop.collectors.files import demo_path, open_recording
from gputop.render.lines import fit_to_width
from gputop.render.palette import Appearance
from gputop.render.view import Row, View
from gputop.screens.painter import Painter
from tests.screens.drawing import HOST_PAGE_NAMES, draw_screen
from tests.support import fold


def seen(screen):
    """A space shows only what fills it."""
    rows = ([screen.buffer[y][x] for x in range(screen.columns)] for y in range(screen.lines))
    return [[cell.bg if cell.data == " " and not cell.reverse else cell for cell in row] for row in rows]


def printed(lines, width, look):
    console = Console(file=io.StringIO(), color_system="256", no_color=False, soft_wrap=True)
    for line in lines:
        console.print(
            Text.assemble(*((look.text(text), look.style(roles)) for text, roles in fit_to_width(line, width)))
        )
    screen = pyte.Screen(width, len(lines))
    pyte.Stream(screen).feed(console.file.getvalue()[:-1].replace("\n", "\r\n"))
    return seen(screen)


class Patched:
    def __init__(self, width, height, look):
        self.painter, self.screen, self._look = Painter(look, ColorSystem.EIGHT_BIT), pyte.Screen(width, height), look
        self.feed = pyte.Stream(self.screen).feed

    def show(self, lines):
        self.feed(patch := self.painter.patch(lines, self.screen.columns))
        return patch

    def check(self, lines):
        patch = self.show(lines)
        assert seen(self.screen) == printed(lines, self.screen.columns, self._look)
        assert self.screen.cursor.attrs == self.screen.default_char
        return patch


@pytest.mark.parametrize("look", [Appearance(), Appearance(colour=False), Appearance(ascii=True, light=True)], ids=str)
def test_the_patched_screen_equals_a_whole_one_through_ticks_pages_and_the_pointer(look):
    recording = open_recording(demo_path("node"))
    session, terminal = fold([], recording.origin), Patched(80, 24, look)
    pages = ["overview"] * 27 + [*HOST_PAGE_NAMES]
    for tick, (page, sample) in enumerate(zip(pages, recording.samples())):
        session.add(sample)
        view = View(page, Row(gpu=tick // 4 % 8), pointer=tick / 40 if tick % 3 else None)
        (terminal.show if tick % 4 else terminal.check)(draw_screen(session, view, 80, 24).lines)


def test_wide_and_combining_characters_come_and_go():
    terminal = Patched(12, 1, Appearance())
    for text in [
        "train.py 10%",
        "訓練.py 10%",
        "a訓練.py 11%",
        "cafe\u0301.py 11%",
        "a訓練訓練訓練",
        "train.py 12%",
        "",
    ]:
        terminal.check([[(text[:3], "selected"), (text[3:], "dim")]])


def test_a_tick_of_eight_gpus_sends_a_small_part_of_the_screen_and_no_change_sends_nothing():
    samples = open_recording(demo_path("node")).samples()
    session, painter = fold(islice(samples, 40)), Painter(Appearance(), ColorSystem.EIGHT_BIT)
    sizes = []
    for sample in islice(samples, 6):
        session.add(sample)
        sizes.append(len(painter.patch(lines := draw_screen(session, View(), 160, 48).lines, 160).encode()))
    assert max(sizes[1:]) < 5000 < sizes[0]
    assert painter.patch(lines, 160) == ""


def test_a_screen_that_was_resized_or_written_on_is_sent_whole():
    terminal, lines = Patched(10, 2, Appearance()), [[("util", "util"), (" 10%", "")], [("idle", "selected")]]
    terminal.check(lines)
    terminal.feed("\x1b[1;1Hwall: hi")
    terminal.painter.forget()
    terminal.check(lines)
    terminal.screen.resize(2, 6)
    terminal.check(lines)
