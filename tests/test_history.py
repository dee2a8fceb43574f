import pytest

from gputop import history as module
from gputop.history import History
from gputop.samples import Reading


def test_it_stays_bounded_and_keeps_old_extremes(monkeypatch):
    monkeypatch.setattr(module, "BUCKETS_KEPT", 100)
    history = History()
    for second in range(30_000):
        history.add(second, Reading(power_w={100: 900, 20_000: 700}.get(second, 100)))
    assert 3600 <= len(history.times) < 3720
    assert history.extremes("power_w", 0) == (100, 700)
    assert history.series("power_w", 29_999, 10_000, 10)[3] == 100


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
