import pytest

from gputop.advisor.session import history as module
from gputop.advisor.session.history import History
from gputop.samples import Reading


def test_it_stays_bounded_and_keeps_old_extremes(monkeypatch):
    monkeypatch.setattr(module, "BUCKETS_KEPT", 100)
    history, odd = History(), {100: 900, 200: 1, 16_000: 50, 18_000: 600, 20_000: 700, 22_000: 300, 24_000: 70}
    for second in range(30_000):
        history.add(second, Reading(power_w=odd.get(second, 100)))
    assert 3600 <= len(history.times) < 3720
    assert [history.extremes("power_w", s) for s in (0, 21_000, 25_000)] == [(50, 700), (70, 300), (100, 100)]
    assert history.series("power_w", 29_999, 10_000, 10)[5] == 100


def test_a_hole_or_an_unknown_value_is_blank_not_zero():
    history = History()
    for second in [*range(1, 21), *range(41, 61)]:
        history.add(second, Reading(power_w=None if second > 50 else 80))
    assert history.series("power_w", 60, 60, 6) == [80, 80, None, None, 80, None]


def test_utilization_is_the_mean_of_the_drivers_samples_and_zooms_in_to_them():
    history = History()
    for second in range(1, 5):
        history.add(second, Reading(util_pct=100, util_samples_pct=(0, 0, 0, 100)))
    assert history.series("util_pct", 4, 2, 2) == pytest.approx([25, 25])
    assert history.series("util_pct", 4, 1, 4) == [0, 0, 0, 100]


@pytest.mark.parametrize("metric, span_s, points", [("util_pct", 30, 172), ("power_w", 19, 19), ("power_w", 600, 40)])
def test_a_series_that_is_drawn_at_every_tick_equals_one_that_is_drawn_once(metric, span_s, points):
    def history_of(seconds, each=lambda history, second: None):
        history = History()
        history.readings_kept = 120
        for second in seconds:
            power_w = None if 280 < second < 285 else second * 37 % 100
            history.add(second + 0.25, Reading(util_pct=1, util_samples_pct=(second % 7, 50), power_w=power_w))
            each(history, second + 0.25)
        return history

    seconds, drawn = [*range(270), 271, *range(278, 300)], []
    history_of(seconds, lambda history, time_s: drawn.append(history.series(metric, time_s, span_s, points)))
    for ticks in (1, 2, 40, 239, 240, 241, *range(269, len(seconds), 3)):
        assert drawn[ticks - 1] == history_of(seconds[:ticks]).series(metric, seconds[ticks - 1] + 0.25, span_s, points)
