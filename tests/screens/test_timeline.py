from functools import cache

import pytest

from gputop.render.graphs import AXIS_WIDTH, graphs
from gputop.render.timeline import Window, paused_columns, phase_band
from gputop.render.view import View
from scripts.simulate import A100, START_S, Work, level, simulate
from tests.support import fold

COLUMNS = 100


def drawn(session, span_s, **view):
    """The lowest row of the utilization graph, the band, and the first heading."""
    lines = graphs(session, View(span_s=span_s, **view), session.tracks, COLUMNS + AXIS_WIDTH, 20).lines
    texts = ["".join(text for text, _ in line) for line in lines]
    assert {len(text) for text in texts} == {COLUMNS + AXIS_WIDTH}
    return next(text for text in texts if text.startswith("    0┤"))[AXIS_WIDTH:], texts[-1][AXIS_WIDTH:], texts[0]


@cache
def ten_minutes():
    """Idle, work from 120 s, a checkpoint at 300 s, and no readings from 480 to 510 s."""
    work = Work("python train.py", lambda t: 0 if t < 120 or 300 <= t < 324 else 97, level(30_000))
    return fold(sample for sample in simulate(A100, 1, [work], 600) if not 480 < sample.time_s - START_S < 510)


def test_phases_are_named_where_they_began():
    _, band, _ = drawn(ten_minutes(), 600)
    assert band.index("idle") < 5 and band.index("steady") == pytest.approx(25, abs=5)


def test_a_hole_in_the_readings_is_blank_in_the_graph_and_the_band():
    graph, band, _ = drawn(ten_minutes(), 600)
    assert graph[81:84] == band[81:84] == "   " and " " not in graph[1:79] + graph[86:]


def test_a_pause_is_marked_counted_and_named_under_the_pointer():
    _, band, heading = drawn(ten_minutes(), 600)
    marked = [column for column, char in enumerate(band) if char == "‖"]
    assert marked and set(marked) <= set(range(49, 55)) and "1 pause" in heading
    assert "pause  GPU 0, at" in drawn(ten_minutes(), 600, pointer=0.52)[2]
    assert "steady  GPU 0, at" in drawn(ten_minutes(), 600, pointer=0.4)[2]


def test_a_short_pause_is_marked_at_a_long_span_unless_every_column_has_one():
    day = Window(86400, 86400, COLUMNS)
    assert paused_columns([(43300, 43320)], day) == {50}
    assert not paused_columns([(start_s, start_s + 20) for start_s in range(0, 86400, 600)], day)


def test_a_phase_too_short_for_its_name_keeps_its_place():
    band = phase_band(["warming"] * 3 + ["stalled"] + ["steady"] * 10, set())
    assert "".join(text for text, _ in band) == "└w─▲└ steady ━"


def test_the_past_that_is_kept_as_means_is_drawn_without_false_holes():
    graph, band, _ = drawn(fold(simulate(A100, 1, [Work("python x.py", level(97), level(900))], 4400)), 3 * 3600)
    assert " " not in graph[61:] and band.count("steady") == 1
