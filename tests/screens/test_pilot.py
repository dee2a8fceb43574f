"""The app under Textual's pilot, on the bundled demos. UPDATE_SCREENS=1 rewrites the expected screens."""

import asyncio
import contextlib
import os
from functools import cache
from pathlib import Path

import pytest
from rich.cells import cell_len

from gputop.advisor.session.marks import marks
from gputop.collectors.files import demo_path, open_recording
from gputop.recording.playback.player import Player
from gputop.render.json_report.host import report
from gputop.render.lines import fit_to_width
from gputop.render.palette import Appearance
from gputop.render.view import Row, View
from gputop.scope import Scope
from gputop.screens.app import Monitor
from tests.screens.drawing import HOST_PAGE_NAMES, draw_screen
from tests.support import fold

EXPECTED = Path(__file__).with_name("expected")
TO_JOBS = ("down",) * 8


@cache
def marks_of(name):
    return marks(fold(open_recording(demo_path(name)).samples()))


@contextlib.asynccontextmanager
async def demo(name="node", size=(80, 24), look=None, at_s=130):
    recording = open_recording(demo_path(name))
    player = Player(recording, Scope(), fold([], recording.origin), known_marks=marks_of(name))
    player.toggle_pause()
    player.seek(at_s + 0.5)
    async with Monitor(player, View(), look or Appearance()).run_test(size=size) as pilot:
        await caught_up(pilot)
        yield pilot


async def caught_up(pilot):
    player = pilot.app.state.player
    while player.seeking or not -0.01 <= player.position_s - player.session.duration_s < 1.01:
        await asyncio.sleep(0.02)
    await pilot.pause()


def screen(pilot):
    return [pilot.app.page.render_line(y).text.rstrip() for y in range(pilot.app.size.height)]


def position_of(pilot, text):
    return next((line.index(text), y) for y, line in enumerate(screen(pilot)) if text in line)


def users(pilot):
    return [word for line in screen(pilot) for word in line.split()[1:3] if word in ("ml", "vision", "nlp")]


@pytest.mark.parametrize(
    ("name", "session", "size", "keys", "look"),
    [
        ("overview-80x24", "node", (80, 24), (), None),
        ("overview-160x48", "node", (160, 48), ("t",), None),
        ("one-gpu-200x60", "fp32", (200, 60), (), None),
        ("one-gpu-80x24-ascii", "starved", (80, 24), (), Appearance(ascii=True)),
        ("gpu-160x48", "leak", (160, 48), ("enter",), None),
        ("job-80x30", "fp32", (80, 30), ("down", "enter"), None),
        ("advice-100x50", "node", (100, 50), ("a",), None),
        ("help-160x48", "node", (160, 48), ("question_mark",), None),
    ],
)
async def test_the_screen_is_as_expected(name, session, size, keys, look):
    async with demo(session, size, look) as pilot:
        await pilot.press(*keys)
        drawn = "\n".join(screen(pilot)) + "\n"
    if os.environ.get("UPDATE_SCREENS"):
        (EXPECTED / f"{name}.txt").write_text(drawn, "utf-8")
    assert drawn == (EXPECTED / f"{name}.txt").read_text("utf-8")


@pytest.mark.parametrize("page", HOST_PAGE_NAMES)
def test_every_page_fits_any_terminal_and_has_an_ascii_form(page):
    session, look = fold(open_recording(demo_path("node")).samples()), Appearance(ascii=True)
    for width, height in [(1, 1), (20, 5), (40, 10), (60, 15), (80, 24), (139, 30), (140, 20), (250, 80)]:
        lines = draw_screen(session, View(page, Row(gpu=4), pointer=0.99), width, height).lines
        assert len(lines) == height
        for line in lines:
            text = "".join(part for part, _ in fit_to_width(line, width))
            assert cell_len(text) == len(look.text(text)) == width
            assert look.text(text).isascii() and look.text(text).count("?") == text.count("?")


async def test_the_table_sorts_filters_and_folds_and_the_selection_stays_on_its_job():
    async with demo(size=(120, 50)) as pilot:
        await pilot.press(*TO_JOBS)
        selected = pilot.app.state.view.selected
        assert users(pilot) == ["ml", "vision", "nlp"]
        await pilot.press("r")
        assert users(pilot) == ["nlp", "vision", "ml"] and pilot.app.state.view.selected == selected
        await pilot.press("full_stop", "f")
        assert users(pilot) == ["ml"] * 5 + ["vision", "nlp"]
        await pilot.press("slash", *"bertq", "backspace", "enter")
        assert users(pilot) == ["nlp"]
        await pilot.press("escape", "t")
        assert len(users(pilot)) == 7


async def test_tab_goes_round_and_escape_retraces_the_way():
    async with demo() as pilot:
        pages = []
        for key in (*["tab"] * 5, "enter", "enter", "e", "escape", "escape", "escape"):
            await pilot.press(key)
            pages.append(pilot.app.page.short_name)
    assert pages[:5] == ["gpu", "job", "advice", "choice", "overview"]
    assert pages[5:] == ["gpu", "job", "environment", "job", "gpu", "overview"]


async def test_the_mouse_selects_opens_sorts_and_reads_a_graph():
    async with demo(size=(160, 48)) as pilot:
        await pilot.click(offset=position_of(pilot, "User"))
        assert users(pilot) == ["ml", "nlp", "vision"]
        x, y = position_of(pilot, "100┤")
        await pilot.hover(offset=(x + 6, y + 1))
        assert "Utilization 0%" in screen(pilot)[y - 1] and "at 14:13:" in screen(pilot)[y - 1]
        row = position_of(pilot, "finetune.py")
        await pilot.click(offset=row)
        await pilot.click(offset=row)
        assert "pid 6200" in screen(pilot)[1]


async def test_copy_takes_the_selected_jobs_action():
    async with demo() as pilot:
        await pilot.press(*"gggg", "c")
        assert pilot.app.clipboard == "--workers 6"


async def test_seeking_back_and_forth_gives_what_playing_there_gave():
    async with demo("leak") as pilot:
        player = pilot.app.state.player
        await pilot.press("3")
        await caught_up(pilot)
        there = report(player.session)
        for key, position_s in (("9", 540), ("left", 510), ("0", 0), ("3", 180)):
            await pilot.press(key)
            await caught_up(pilot)
            assert player.session.duration_s == pytest.approx(position_s, abs=1.1)
        assert report(player.session) == there
        await pilot.press(*["right_square_bracket"] * 7, "p")
        while not player.ended:
            await asyncio.sleep(0.02)
        await pilot.pause()
        assert "‖ end" in screen(pilot)[-2]


async def test_keys_and_clicks_go_from_event_to_event():
    async with demo("leak", at_s=0) as pilot:
        player, said = pilot.app.state.player, []
        for _ in range(len(player.marks) + 1):
            await pilot.press("n")
            said.append(pilot.app.state.message.text)
        assert "Out of memory in ~8 min" in said[0] and said[-1] == "There is no later event."
        assert sum("ran out of memory" in text for text in said) == 1 and len(set(said)) == len(said)
        await caught_up(pilot)
        assert player.paused and not player.session.jobs
        await pilot.press("N")
        assert pilot.app.state.message.text == said[-3]
        await pilot.press("E", "home", "enter")
        await caught_up(pilot)
        assert pilot.app.page.short_name == "overview" and player.session.time_s == player.marks[0].time_s
        await pilot.press("escape")
        await pilot.click(offset=(screen(pilot)[-2].rindex("✖"), 22))
        assert "ran out of memory" in pilot.app.state.message.text


async def test_a_recording_has_no_process_to_signal():
    async with demo() as pilot:
        await pilot.press(*TO_JOBS, "K")
        assert "recording" in screen(pilot)[-1] and pilot.app.page.short_name == "overview"
