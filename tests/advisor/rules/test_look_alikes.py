"""The causes of low utilization and of a low clock, each beside what merely looks like it."""

import pytest

from gputop.samples import Origin, Placement, Process, Usage
from gputop.samples.progress import OPTIMIZER_STEPS, JobProgress
from gputop.scope import Scope
from scripts.simulate import A100, H100, RTX4090, START_S, T4, Work, level, simulate, square
from tests.support import GIB, MIB, acted_on, edited, fold, probed, remarks, without_processes

SIZING = {"batch-size", "gpu-downgrade", "gpu-upgrade"}
POWER_CAP = 0x4
TRAINING = Work("python train.py", level(99), level(12000))


def with_readings(model, **readings):
    return acted_on(fold(edited(simulate(model, 1, [TRAINING], 40), lambda _second: readings)))


@pytest.mark.parametrize(
    ("model", "readings", "words"),
    [
        (H100, {"throttle_mask": POWER_CAP, "sm_clock_mhz": 1100, "power_w": 310}, "power cap"),
        (RTX4090, {"throttle_mask": POWER_CAP, "sm_clock_mhz": 240, "power_w": None}, "power cap"),
        (RTX4090, {"pstate": 5, "sm_clock_mhz": 700, "power_w": 70, "pcie_gen": 1}, "idle state"),
        (A100, {"sm_clock_mhz": 510, "power_w": 130}, "stuck at a low clock"),
    ],
)
def test_a_clock_that_was_pinned_from_the_start_is_a_warning_and_nothing_else_is_blamed(model, readings, words):
    advice = with_readings(model, **readings)
    assert list(advice) == ["power-throttle"]
    assert advice["power-throttle"].severity == "warning" and words in advice["power-throttle"].title


@pytest.mark.parametrize("power_w", [69, None])
def test_a_low_clock_at_the_default_power_limit_is_normal(power_w):
    assert "power-throttle" not in with_readings(T4, throttle_mask=POWER_CAP, sm_clock_mhz=660, power_w=power_w)


def test_a_narrow_link_is_still_reported_in_an_idle_state():
    assert "link-degraded" in with_readings(RTX4090, pstate=8, pcie_gen=1, pcie_width=1, max_pcie_width=16)


def log_of(util_pct, memory_mib=None, seconds=3000):
    work = Work("", util_pct, memory_mib or level(21000), noise_pct=4)
    return fold(without_processes(simulate(A100, 1, [work], seconds, interval_s=20)))


def falling(second):
    return 90 - second / 45


def test_a_gradual_fall_in_utilization_is_a_slowdown_and_gets_no_sizing_advice():
    advice = acted_on(log_of(falling))
    assert advice["slowdown"].severity == "warning" and SIZING.isdisjoint(advice)


@pytest.mark.parametrize(
    ("util_pct", "memory_mib"),
    [
        pytest.param(lambda second: 90 if second < 2000 else 30, None, id="an evaluation"),
        pytest.param(lambda second: (90, 60, 30, 30)[int(second / 1000)], None, id="three stages"),
        pytest.param(falling, lambda second: 21000 if second < 600 else 35000, id="another job"),
        pytest.param(falling, level(76000), id="a server"),
        pytest.param(lambda second: 90 - second % 600 / 9, None, id="a load that comes back"),
    ],
)
def test_other_falls_in_utilization_are_no_slowdown(util_pct, memory_mib):
    assert "slowdown" not in acted_on(log_of(util_pct, memory_mib))


def logging(samples, step_at, total_at=lambda _second: 9000):
    """Yield the samples with the step that their job has logged by each second."""
    for sample in samples:
        second = round(sample.time_s - START_S)
        job, step = sample.processes[0].job, int(step_at(second))
        record = JobProgress(job, "train.log", step, total_at(second), OPTIMIZER_STEPS, sample.time_s)
        yield sample._replace(progress=(record,))


def halved_at_300(second):
    return 4 * min(second, 300) + 1.6 * max(second - 300, 0)


def test_logged_steps_show_a_sudden_slowdown_at_full_utilization():
    advice = acted_on(fold(logging(simulate(A100, 1, [TRAINING], 450, 5), halved_at_300)))["slowdown"]
    assert "40%" in advice.title and advice.grade == "job"


@pytest.mark.parametrize(
    ("step_at", "total_at"),
    [
        pytest.param(lambda second: 4 * (min(second, 200) + max(second - 420, 0)), level(9000), id="an evaluation"),
        pytest.param(halved_at_300, lambda second: 9000 if second < 300 else 2000, id="a new stage"),
    ],
)
def test_other_falls_in_the_rate_of_steps_are_no_slowdown(step_at, total_at):
    assert "slowdown" not in acted_on(fold(logging(simulate(A100, 1, [TRAINING], 450, 5), step_at, total_at)))


def on_three_gpus(util_pct, memory_mib, **work):
    return acted_on(
        fold(simulate(RTX4090, 3, [Work("python sft.py", util_pct, level(memory_mib), range(3), **work)], 45))
    )


@pytest.mark.parametrize(("memory_mib", "fits_one"), [(6000, True), (9000, False)])
def test_gpus_that_take_turns_are_named_with_whether_one_would_do(memory_mib, fits_one):
    advice = on_three_gpus(level(31), memory_mib)
    assert list(advice) == ["taking-turns"]
    assert (advice["taking-turns"].suggest == {"gpus": 1}) == fits_one


def test_ranks_and_gpus_that_work_at_the_same_time_do_not_take_turns():
    assert "taking-turns" not in on_three_gpus(level(31), 6000, launcher="torchrun")
    assert "taking-turns" not in on_three_gpus(level(60), 6000)
    assert "taking-turns" not in on_three_gpus(square(98, 6, 0.33), 6000)


def with_ranks_on_gpu_0(gpus, memory_mib, util_pct=None):
    work = TRAINING._replace(gpus=gpus, launcher="torchrun")
    for sample in simulate(A100, 3, [work], 45):
        extra = (Placement(placed.pid, 0, memory_mib * MIB, util_pct) for placed in sample.placements if placed.gpu)
        yield sample._replace(placements=(*sample.placements, *extra))


@pytest.mark.parametrize(("gpus", "ranks"), [((0, 1, 2), "ranks 1-2"), ((1, 2), "ranks 0-1")])
def test_memory_that_ranks_hold_on_another_gpu_is_added_up(gpus, ranks):
    title = acted_on(fold(with_ranks_on_gpu_0(gpus, 1024)))["stray-context"].title
    assert "2.0 GiB on GPU 0" in title and ranks in title


def test_ranks_that_compute_on_another_gpu_or_keep_half_their_model_there_are_not_stray():
    assert "stray-context" not in acted_on(fold(with_ranks_on_gpu_0((0, 1, 2), 1024, util_pct=20)))
    assert "stray-context" not in acted_on(fold(with_ranks_on_gpu_0((0, 1, 2), 11000)))


ON_CPU = Work("python detect.py", level(0), level(410), main_cpu_pct=380, workers=0)


def advice_on(work, edit=lambda _second: None, seconds=300):
    return acted_on(fold(edited(simulate(RTX4090, 1, [work], seconds, 5), edit)))


def test_a_job_that_only_holds_a_context_and_keeps_the_cpu_busy_computes_there():
    assert list(advice_on(ON_CPU, seconds=1000)) == ["on-cpu"]


@pytest.mark.parametrize(
    ("work", "edit"),
    [
        pytest.param(ON_CPU._replace(start_s=100), None, id="starting"),
        pytest.param(ON_CPU, lambda _second: {"compiler_cpu_pct": 90}, id="compiling"),
        pytest.param(ON_CPU, lambda second: {"rss_bytes": int(GIB * (1 + second / 50))}, id="tokenizing into RAM"),
        pytest.param(ON_CPU._replace(workers=8, worker_cpu_pct=95), None, id="tokenizing in workers"),
        pytest.param(ON_CPU, lambda _second: {"write_mibs": 80}, id="saving"),
        pytest.param(ON_CPU._replace(command="python -m ipykernel_launcher"), None, id="a notebook"),
        pytest.param(ON_CPU._replace(memory_mib=level(14000)), None, id="a model that is on the GPU"),
        pytest.param(ON_CPU._replace(util_pct=level(2), noise_pct=0), None, id="a tiny model"),
        pytest.param(ON_CPU._replace(main_cpu_pct=3), None, id="asleep"),
    ],
)
def test_other_jobs_beside_an_idle_gpu_are_not_said_to_compute_on_the_cpu(work, edit):
    assert "on-cpu" not in advice_on(work, edit or (lambda _second: None))


def attached_to_job_on_no_gpu(gpu_count, hidden_work=()):
    """Return the advice on a job that logs steps and is listed on no GPU. `hidden_work` is on one, unlisted."""
    job = {"processes": (Process(7, "7@0", "python train.py", started_s=START_S),), "usage": (Usage(7, 390),)}
    samples = (sample._replace(placements=(), **job) for sample in simulate(T4, 1, hidden_work, 60))
    samples = (sample._replace(gpus=sample.gpus[:gpu_count]) for sample in logging(samples, lambda second: second))
    return acted_on(fold(map(Scope(pid=7).narrow, samples), Origin(attached_pid=7)))


def test_an_attached_job_on_no_gpu_is_warned_only_if_the_machine_has_a_gpu_that_it_cannot_be_using():
    assert attached_to_job_on_no_gpu(1)["on-cpu"].severity == "warning"
    assert "on-cpu" not in attached_to_job_on_no_gpu(0)
    assert "on-cpu" not in attached_to_job_on_no_gpu(1, [TRAINING])


@pytest.mark.parametrize(
    ("util_pct", "memory_mib", "cpu_pct", "is_split"),
    [
        (level(22), 22500, 600, True),
        (level(9), 7000, 800, True),
        (level(92), 22500, 100, False),
        (square(90, 10, 0.2), 22500, 60, False),
        (level(20), 22500, 22, False),
    ],
)
def test_a_server_is_split_if_its_cpu_works_while_its_gpu_has_little_to_do(util_pct, memory_mib, cpu_pct, is_split):
    work = Work("./llama-server -m m.gguf", util_pct, level(memory_mib), main_cpu_pct=cpu_pct, workers=0)
    assert ("on-cpu" in acted_on(fold(simulate(RTX4090, 1, [work], 60)))) == is_split


SMALL_BATCH = Work("python train.py --batch-size 8", level(30), level(9000))


def test_a_larger_batch_is_a_guess_until_the_job_is_seen_from_inside():
    guess = acted_on(fold(simulate(A100, 1, [SMALL_BATCH], 40)))["batch-size"]
    assert "guess" in guess.title and "main thread" in guess.evidence[-1] and "gputop -p 4200" in guess.action
    assert "guess" not in acted_on(fold(probed(simulate(A100, 1, [SMALL_BATCH], 40))))["batch-size"].title


def test_no_larger_batch_is_advised_while_memory_swings():
    session = log_of(level(30), square(30000, 200, 0.5, low=18000), seconds=1200)
    assert "batch-size" not in acted_on(session) and "swings" in remarks(session)["batch-size"].title


def test_a_slowdown_withdraws_the_larger_batch_that_was_advised_before_it_showed():
    def util_pct(second):
        return min(60, 80 - second / 50)

    assert "batch-size" in acted_on(log_of(util_pct, seconds=900))
    advice = acted_on(log_of(util_pct))
    assert "slowdown" in advice and SIZING.isdisjoint(advice)
