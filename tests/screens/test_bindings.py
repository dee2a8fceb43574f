"""The footer, the help page and the command palette come from the bindings, and keys act in the order typed."""

import asyncio
import contextlib
import re
from itertools import islice

import pytest
from textual import events
from textual.command import CommandPalette

from gputop.collectors.files import demo_path, open_recording
from gputop.collectors.jobs import control
from gputop.render.palette import Appearance
from gputop.render.view import View
from gputop.screens.app import Monitor
from gputop.screens.keys import bindings_by_key, key_name
from gputop.screens.navigation import page_class
from gputop.screens.page_list import FLEET_PAGES, HOST_PAGES
from tests.screens.drawing import draw_fleet, draw_screen
from tests.screens.test_fleet_screen import StillFeed, fleet_of, samples, text_of
from tests.screens.test_pilot import TO_JOBS, demo, position_of, screen, users
from tests.support import fold


def node_session():
    return fold(islice(open_recording(demo_path("node")).samples(), 130))


@contextlib.asynccontextmanager
async def live(session=None):
    async with Monitor(StillFeed(session or node_session()), View(), Appearance()).run_test(size=(120, 50)) as pilot:
        yield pilot


async def type_at_once(pilot, *keys):
    """Queue the keys together, as a terminal delivers fast typing. The pilot would wait after each."""
    for key in keys:
        pilot.app.post_message(events.Key(key, key if len(key) == 1 else None))
    for _ in range(3):
        await pilot.pause()


@pytest.mark.parametrize("entry", HOST_PAGES + FLEET_PAGES, ids=lambda entry: entry.name)
def test_every_footer_key_is_bound_with_a_label_and_every_binding_has_an_action(entry):
    page = page_class(entry.name)
    bindings = bindings_by_key(page)
    assert all(bindings[key].description for key in page.FOOTER_KEYS + page.REQUIRED_FOOTER_KEYS)
    for binding in bindings.values():
        namespace, _, action = binding.action.partition("(")[0].rpartition(".")
        assert hasattr(Monitor if namespace else page, f"action_{action}")


@pytest.mark.parametrize("pages", [HOST_PAGES, FLEET_PAGES], ids=["host", "fleet"])
def test_the_help_has_the_sentence_of_every_binding(pages):
    if pages is HOST_PAGES:
        text = text_of(draw_screen(node_session(), View("help"), 120, 200))
    else:
        text = text_of(draw_fleet(fleet_of(samples()[:8]), 120, 200, "help"))
    for owner in (Monitor, *(page_class(entry.name) for entry in pages)):
        assert all(binding.tooltip in text for binding in bindings_by_key(owner).values())


def test_keys_are_named_as_on_a_keyboard():
    keys = ["slash", "plus", "question_mark", "G", "enter", "space", "f1", "ctrl+c", "shift+tab", "shift+left"]
    assert list(map(key_name, keys)) == ["/", "+", "?", "G", "Enter", "Space", "F1", "Ctrl-C", "Shift-Tab", "Shift-←"]


async def test_a_filter_takes_the_keys_of_the_page_and_of_the_replay_as_text():
    async with demo() as pilot:
        position_s = pilot.app.state.player.position_s
        await pilot.press("slash", *"qa5pK?", "space", "tab", "ctrl+p")
        assert screen(pilot)[-1].startswith(" Filter: qa5pK? ▏") and pilot.app.page.short_name == "overview"
        assert (pilot.app.state.player.position_s, pilot.app.state.player.paused) == (position_s, True)
        await pilot.press("ctrl+u")
        pilot.app.post_message(events.Paste(" bert\n"))
        await pilot.press("enter")
        assert users(pilot) == ["nlp"]


async def test_keys_that_arrive_together_act_in_order():
    async with live() as pilot:
        await type_at_once(pilot, "a", "w", "slash", *"berq", "backspace", "t", "enter", "end", "enter")
        assert pilot.app.state.view.filter == "bert" and "pid 6200" in screen(pilot)[0]


async def test_a_click_ends_the_typing_of_a_filter_and_still_counts():
    async with live() as pilot:
        await pilot.press("slash", *"py")
        await pilot.click(offset=position_of(pilot, "User"))
        await pilot.pause()
        assert (pilot.app.state.view.filter, pilot.app.state.view.sort) == ("py", "User")
        assert "q quit" in screen(pilot)[-1]


@pytest.mark.parametrize("answer, is_sent", [(["y"], True), (["x", "y"], False), (["q", "y"], False)])
async def test_any_other_key_cancels_a_signal_even_if_y_follows_at_once(monkeypatch, answer, is_sent):
    sent = []
    monkeypatch.setattr(control, "send_signal", lambda process, number: sent.append(process.pid))
    async with live() as pilot:
        await type_at_once(pilot, "end", "K", *answer)
        assert sent == ([6200] if is_sent else [])
        assert pilot.app.is_running and pilot.app.page.short_name == "overview"


async def test_the_environment_is_that_of_the_process_that_the_page_names(monkeypatch):
    monkeypatch.setattr(control, "read_environment", lambda process: {"OWNER": f"process-{process.pid}"})
    async with live() as pilot:
        await pilot.press(*"gggg", "e")
        assert "process-5200" in "".join(screen(pilot))
        await pilot.press("g")
        assert "pid 6200" in screen(pilot)[0] and "process-6200" in "".join(screen(pilot))


async def run_command(pilot, words):
    await pilot.press("ctrl+p", *words)
    while not pilot.app.screen.query_one("CommandList").option_count or pilot.app.screen.query("*.--populating"):
        await asyncio.sleep(0.02)
    await pilot.press("enter")
    while CommandPalette.is_open(pilot.app):
        await asyncio.sleep(0.02)
    await pilot.pause()


def commands(pilot):
    """Return the keys that the palette shows beside each sentence."""
    return dict(re.split("  +", command.title) for command in pilot.app.get_system_commands(pilot.app.page))


async def test_the_palette_runs_the_commands_of_the_page_and_of_a_replay():
    async with demo() as pilot:
        await pilot.press(*TO_JOBS)
        await run_command(pilot, "faster")
        assert pilot.app.state.player.speed == 2 and commands(pilot)["Pause or resume"] == "p Space"
        await run_command(pilot, "evidence")
        assert pilot.app.page.short_name == "advice"


async def test_the_palette_of_a_live_fleet_has_its_own_commands_and_none_of_a_replay():
    async with live(fleet_of(samples())) as pilot:
        await pilot.press("ctrl+p")
        assert commands(pilot)["Show the next metric on the map"] == "m" and "Pause or resume" not in commands(pilot)


async def test_the_only_host_is_shown_until_a_second_one_appears():
    first, second = samples()[:2]
    async with live(fleet_of([first])) as pilot:
        await pilot.press("tab")
        assert pilot.app.page.name == "host.gpu"
        pilot.app.state.feed.session.add(second)
        pilot.app.redraw()
        assert pilot.app.page.name == "fleet.hosts"


async def test_the_wheel_moves_the_selection_or_scrolls_and_the_footer_can_be_clicked():
    async def turn_wheel():
        pilot.app.post_message(events.MouseScrollDown(None, 5, 10, 0, 0, 0, False, False, False, 5, 10))
        await pilot.pause()

    async with demo() as pilot:
        await turn_wheel()
        assert pilot.app.state.view.selected.gpu == 1
        await pilot.click(offset=position_of(pilot, "? help"))
        await pilot.pause()
        before = screen(pilot)
        await turn_wheel()
        assert pilot.app.page.name == "host.help" and screen(pilot)[3] == before[6]
