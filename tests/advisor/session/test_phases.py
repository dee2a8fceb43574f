import pytest

from scripts.simulate import A100, Work, level, ramp, simulate, square
from tests.support import fold, without_processes


def phase_after(seconds, util, interval_s=1, memory=None, **work):
    samples = simulate(A100, 1, [Work("python x.py", util, memory or level(9000), **work)], seconds, interval_s)
    return fold(samples).tracks[0].phase.name


@pytest.mark.parametrize(
    ("expected", "seconds", "util"),
    [
        ("unknown", 2, level(90)),
        ("idle", 20, level(0)),
        ("steady", 20, level(90)),
        ("steady", 30, ramp(90, 10)),
        ("warming", 25, ramp(100, 30)),
        ("periodic", 30, square(97, 2.3, 0.35)),
        ("periodic", 295, square(97, 30, 0.5)),
        ("idle", 200, lambda t: 95 * (t < 180)),
        ("steady", 340, lambda t: 95 if t < 300 else 40),
        ("drifting", 320, lambda t: 95 if t < 300 else 95 - 3 * (t - 300)),
    ],
)
def test_the_present_phase_is_named(expected, seconds, util):
    assert phase_after(seconds, util) == expected


@pytest.mark.parametrize("interval_s", [0.1, 1, 5, 60])
def test_any_interval_settles(interval_s):
    assert phase_after(max(40, 30 * interval_s), level(70), interval_s, noise_pct=10) == "steady"


def test_a_flat_line_at_low_power_is_stalled_not_steady():
    assert phase_after(60, level(100), power=0.05, bus=0) == "stalled"
    assert phase_after(60, level(100), power=0.05, bus=0.2) == "steady"


def test_growing_memory_is_not_stable_though_the_load_is():
    assert phase_after(200, level(90), memory=lambda t: 9000 + 10 * t) == "drifting"


def test_short_evaluations_do_not_end_a_phase():
    work = Work("python x.py", lambda t: 50 if t % 90 > 85 else 96, level(9000))
    assert len(fold(simulate(A100, 1, [work], 900)).tracks[0].phase_changes) == 1


def test_readings_before_a_long_hole_are_another_run():
    first = list(without_processes(simulate(A100, 1, [Work("", level(90), level(9000))], 100)))
    session = fold([*first, *(sample._replace(time_s=sample.time_s + 3600) for sample in first[:3])])
    assert session.tracks[0].phase.name == "unknown"
    assert session.tracks[0].watched_s == pytest.approx(102, abs=0.1)


def test_rare_bursts_become_one_periodic_phase_not_a_string_of_idle_ones():
    work = Work("python x.py", square(90, 25, 0.08), level(9000))
    names = [name for _, name in fold(simulate(A100, 1, [work], 600)).tracks[0].phase_changes]
    assert names[-1] == "periodic" and len(names) <= 3


def test_the_warm_up_stays_out_of_the_stable_window():
    session = fold(simulate(A100, 1, [Work("python x.py", ramp(98, 10), level(9000))], 34))
    assert session.observations[0].util_pct == pytest.approx(98, abs=1.5)
