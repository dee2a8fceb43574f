from gputop.advisor.findings import choices
from gputop.render.lines import fit_to_width
from gputop.render.palette import Appearance
from gputop.render.view import Row, View
from scripts.make_demos import STARVED
from scripts.simulate import A100, H100, RTX4090, simulate
from tests.advisor.rules.test_choice import FOUR_RANKS, SATURATED, SMALL, watch
from tests.screens.drawing import host_page
from tests.screens.test_pilot import demo, position_of, screen
from tests.support import fold, without_processes


def drawn(session, size=(80, 24), option=None):
    page = host_page(session, View("choice", Row(gpu=0)))
    page.selected_label = option
    lines = page.draw(*size).lines
    return ["".join(text for text, _ in fit_to_width(line, size[0])) for line in lines]


def place_of(symbol, lines):
    return next((line.index(symbol), y) for y, line in enumerate(lines) if symbol in line)


def test_a_cheaper_slower_pick_is_plotted_left_of_and_below_staying():
    lines = drawn(watch(H100, SMALL), (160, 48))
    plot = [line[:64] for line in lines]
    (pick_x, pick_y), (stay_x, stay_y) = place_of("★", plot), place_of("◆", plot)
    assert pick_x < stay_x and pick_y >= stay_y and "stay" in "".join(plot[stay_y - 2 : stay_y + 3])


def test_a_small_terminal_has_the_plot_and_the_table():
    text = "\n".join(drawn(watch(H100, SMALL)))
    assert all(words in text for words in ("Speed against cost", "◆ stay", "By cost to finish", "offers, 2026-"))


def test_every_option_can_be_selected_at_any_size_and_in_ascii():
    look = Appearance(ascii=True)
    for session in (watch(H100, FOUR_RANKS), watch(RTX4090, SATURATED, available_gpus=("t4", "b200"))):
        for option in choices(session.findings.all)[0][1].ranking.options:
            for size in [(20, 5), (52, 18), (80, 24), (140, 20), (160, 48)]:
                lines = drawn(session, size, option=option.label)
                text = "".join(lines)
                assert len(lines) == size[1] and look.text(text).count("?") == text.count("?")
                assert size[0] < 50 or option.label in text


def test_the_screen_says_why_there_is_nothing_to_compare():
    assert "waits for the host" in "".join(drawn(watch(A100, STARVED, seconds=90)))
    assert "available_gpus" in "".join(drawn(watch(RTX4090, SATURATED)))
    assert "mutes gpu-upgrade" in "".join(drawn(watch(A100, SATURATED, mute=("gpu-upgrade",))))


def test_the_idle_end_of_a_log_shows_the_ranking_with_its_times():
    text = "".join(drawn(fold(without_processes(simulate(A100, 1, [SMALL._replace(end_s=120)], 240)))))
    assert "GPU 0, from" in text and "★" in text


async def test_keys_and_clicks_select_an_option_in_a_replay():
    async with demo("fp32", (160, 48)) as pilot:
        await pilot.press("w", "home")
        assert " 1 of " in "".join(screen(pilot))
        await pilot.press("down", "down")
        assert " 3 of " in "".join(screen(pilot))
        await pilot.click(offset=position_of(pilot, "◆"))
        assert pilot.app.page.selected_label == "H100 SXM"
        await pilot.press("w")
        assert pilot.app.page.short_name == "overview"
