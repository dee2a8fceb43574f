"""Advice from the probe, on simulated reports."""

from pathlib import Path

import pytest

from gputop.advisor.session.marks import marks
from gputop.advisor.session.step_history import StepHistory
from gputop.collectors.files import open_recording
from gputop.recording.snapshot.export import Export
from gputop.render.json_report.host import report
from gputop.render.lines import width_of
from gputop.render.text_report import host as host_text
from gputop.render.view import View
from gputop.samples import EarlierModel, Origin
from scripts.make_demos import PRETRAIN
from scripts.simulate import A100, H100, Work, level, simulate
from tests.screens.drawing import HOST_PAGE_NAMES, draw_screen
from tests.support import GIB, acted_on, edited, finding, fold, probed, remarks

JOB = Work("python train.py --workers 0", level(98), level(13000), workers=0)
WAITS = {"data_wait_s": 0.075, "cpu_s": 0.025, "data_cpu_s": 0.0}  # of a 100 ms step, and asleep meanwhile


def watch(work=JOB, model=A100, step=None, cores=None, origin=None, **options):
    samples = simulate(model, len(work.gpus), [work], 40)
    samples = edited(samples, lambda _: {"cores": cores}) if cores else samples
    return fold(probed(samples, **{"each_rank": lambda _: step or {}} | options), origin)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_loader_that_takes_three_times_the_work_needs_four_workers(on_cpu):
    advice = acted_on(watch(JOB._replace(util_pct=level(25)), step=WAITS, on_cpu=on_cpu))
    assert list(advice) == ["input-starved"]
    starved = advice["input-starved"]
    assert (starved.severity, starved.grade, starved.paste) == ("warning", "probe", "--workers 4")
    assert 2.5 < starved.effect["speedup"].low < 4 < starved.effect["speedup"].high


def test_a_loader_that_computes_on_the_only_core_needs_cores_and_not_workers():
    step = WAITS | {"cpu_s": 0.1, "data_cpu_s": 0.075}
    advice = acted_on(watch(step=step, cores=1, on_cpu=True))["input-starved"]
    assert advice.suggest["cause"] == "cpu-quota" and advice.suggest["cores"] >= 4 and advice.paste is None


@pytest.mark.parametrize("cpu_pct", [0, None])
def test_workers_that_sleep_or_are_unmeasured_are_not_said_to_lack_cores(cpu_pct):
    samples = edited(simulate(A100, 1, [JOB], 20), lambda _: {"cores": 2, "workers": 2, "workers_cpu_pct": cpu_pct})
    advice = acted_on(fold(probed(samples, each_rank=lambda _: WAITS, workers=2, on_cpu=True)))["input-starved"]
    assert advice.suggest["cause"] == "workers" and (advice.effect["speedup"].low > 2) == (cpu_pct == 0)


def test_a_small_wait_that_more_workers_would_hardly_shorten_is_only_a_remark():
    session = watch(step={"data_wait_s": 0.016, "cpu_s": 0.084, "epoch_wait_s": 0.007}, workers=6, on_cpu=True)
    assert not acted_on(session) and "little to gain" in remarks(session)["input-starved"].title


def test_workers_that_start_again_each_epoch_are_to_be_kept_and_not_multiplied():
    advice = acted_on(watch(step=WAITS | {"epoch_wait_s": 0.07}, workers=4, on_cpu=True))["input-starved"]
    assert "persistent_workers=True" in advice.paste and "workers" not in advice.suggest


def test_waiting_for_data_while_the_gpu_works_through_its_queue_is_no_fault():
    session = watch(step=WAITS)
    assert "input-starved" not in acted_on(session) and "busy meanwhile" in remarks(session)["input-starved"].title


def test_the_batch_that_fits_comes_from_what_is_allocated_and_not_from_a_full_cache():
    work = Work("python train.py --batch-size 32", level(42), level(70_000), power=0.3)
    sizes = {"parameter_bytes": GIB, "gradient_bytes": GIB, "optimizer_bytes": 2 * GIB}
    peaks = {"allocated_peak_bytes": 11 * GIB, "reserved_peak_bytes": 69_000 * 2**20}
    assert "batch-size" not in acted_on(fold(simulate(A100, 1, [work], 40)))
    advice = acted_on(watch(work, totals=lambda _: peaks, **sizes))["batch-size"]
    assert (advice.paste, advice.grade) == ("--batch-size 128", "probe")
    assert 200 <= advice.suggest["largest_batch_size"] < 32 * (80 - 3) / 8
    assert advice.effect["memory_bytes"].low < (3 + 4 * 8 + 1) * GIB < advice.effect["memory_bytes"].high


def test_a_peak_that_may_be_an_earlier_models_says_nothing_of_the_batch_that_fits():
    work = Work("python train.py --batch-size 32", level(42), level(70_000), power=0.3)
    facts = {"parameter_bytes": GIB, "model_number": 2, "earlier_models": (EarlierModel(1),)}
    assert "batch-size" not in acted_on(watch(work, totals=lambda _: {"allocated_peak_bytes": 11 * GIB}, **facts))


def test_the_summary_says_when_its_figures_are_the_hosts_or_those_of_some_ranks():
    summary = "".join(part for line in host_text.summary(watch(rank=0, world_size=16), [], 100) for part, _ in line)
    assert "Host time" in summary and "320 samples/s, from 1 of 16 ranks" in summary


def test_the_precision_in_use_overrules_the_command_line():
    work = JOB._replace(command="python train.py --precision bf16")
    advice = acted_on(watch(work, precision="fp32"))["precision"]
    assert (advice.suggest, advice.grade) == ({"precision": "bf16"}, "probe")
    assert "precision" not in acted_on(watch(JOB._replace(command="python train.py --fp32"), precision="bf16"))


@pytest.mark.parametrize(
    ("on_cpu", "slow", "others"),
    [
        (False, {"data_wait_s": 0.04}, {}),
        (True, {"forward_s": 0.06, "backward_s": 0.03}, {"backward_s": 0.07}),
        (True, {"forward_s": 0.02}, {"forward_s": 0.06}),
    ],
)
def test_the_slow_rank_is_the_one_that_does_not_wait(on_cpu, slow, others):
    work = PRETRAIN._replace(start_s=0)
    samples = edited(simulate(A100, 4, [work], 40), lambda _: {"util_pct": 55}, gpus=[2])
    found = finding(
        fold(probed(samples, each_rank=lambda rank: slow if rank == 2 else others, on_cpu=on_cpu)), "straggler"
    )
    assert (found.advice.suggest, found.gpus) == ({"rank": 2}, [] if on_cpu else [2])
    assert found.advice.effect["speedup"].high == pytest.approx(1 / 0.6)
    assert "straggler" not in acted_on(watch(work, step=others, on_cpu=on_cpu))


@pytest.mark.parametrize(("util_pct", "speedup"), [(99, None), (82, 1 / 0.82)])
def test_a_late_rank_delays_the_others_by_no_more_than_its_gpu_rests(util_pct, speedup):
    work = PRETRAIN._replace(start_s=0, gpus=(0, 1))
    samples = edited(simulate(A100, 2, [work], 40), lambda _: {"util_pct": util_pct})
    waits = [{"data_wait_s": 0.01}, {"data_wait_s": 0.06}]
    advice = acted_on(fold(probed(samples, step_s=0.2, each_rank=waits.__getitem__))).get("straggler")
    assert (advice and advice.effect["speedup"].high) == pytest.approx(speedup)


def test_the_steps_of_an_earlier_model_are_not_mixed_into_the_next_ones():
    """The second model has taken more steps than the first by its first report, so no total goes down."""
    samples = list(simulate(A100, 1, [JOB], 40))
    first = list(probed(samples, step_s=1, on_cpu=True, model_number=1))[:20]
    second = list(probed(samples, step_s=0.1, on_cpu=True, model_number=2))[20:]
    session, progress = fold([]), StepHistory()
    for sample in first + second:
        session.add(sample)
        progress.add(session)
    [job] = session.jobs.values()
    step_times_s = [*job.steps.step_times_s(100), *(stride.step.step_s for stride in progress.step_totals(job))]
    assert step_times_s and step_times_s == pytest.approx([0.1] * len(step_times_s))


def test_a_rank_with_less_to_do_in_both_passes_is_not_the_slow_one():
    light, heavy = {"forward_s": 0.01, "backward_s": 0.02}, {"forward_s": 0.03, "backward_s": 0.06}
    work = PRETRAIN._replace(start_s=0, gpus=(0, 1))
    assert "straggler" not in acted_on(watch(work, each_rank=lambda rank: heavy if rank else light, on_cpu=True))


def test_allocator_retries_are_pressure_and_an_error_is_an_event():
    assert "cache" in acted_on(watch(totals=lambda steps: {"allocator_retries": steps // 10}))["memory-pressure"].title
    assert "memory-pressure" not in acted_on(watch(totals=lambda _: {"allocator_retries": 1}))
    session = watch(totals=lambda steps: {"out_of_memory_errors": int(steps > 200)}, on_cpu=True)
    assert acted_on(session)["memory-pressure"].suggest["batch_size"] == 16
    assert [round(m.time_s - session.began_s) for m in marks(session) if m.kind == "out-of-memory"] == [21]


def test_an_error_in_the_first_steps_counts_only_if_the_job_dies_of_it():
    def ending_after(seconds):
        *samples, last = probed(simulate(A100, 1, [JOB], seconds), totals=lambda _: {"out_of_memory_errors": 1})
        ended = tuple(probe._replace(counts=probe.counts._replace(ended=True)) for probe in last.probes)
        return acted_on(fold([*samples, last._replace(probes=ended)])).get("memory-pressure")

    assert ending_after(10) is None and ending_after(0).severity == "critical"


def test_the_report_has_throughput_mfu_and_cost_for_all_ranks():
    step = {"tokens": 32 * 512, "data_wait_s": 0.003, "paused_s": 0.025}
    options = {"precision": "bf16", "flops_per_step": 39.56e12, "origin": Origin(usd_per_hour=3.6)}
    found = report(watch(PRETRAIN._replace(start_s=0), H100, step, **options))
    probe = found["jobs"][0]["probe"]
    assert (probe["step_s"], probe["data_wait_pct"], probe["batch_size"], len(probe["ranks"])) == (0.1, 3, 32, 4)
    assert (probe["samples_per_s"], probe["mfu_pct"]) == (4 * 320, pytest.approx(40, abs=0.1))
    assert probe["usd_per_million_samples"] == pytest.approx(4 * 0.001 * 1.25e6 / 1280, rel=1e-3)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_snapshot_keeps_it_and_every_page_shows_it(on_cpu):
    samples = list(probed(simulate(A100, 1, [JOB._replace(end_s=70)], 130), each_rank=lambda _: WAITS, on_cpu=on_cpu))
    export = Export(Path("run.gz"), Origin())
    for sample in samples:
        export.add(sample)
    export.close()
    assert list(open_recording(Path("run.gz")).samples()) == samples
    running, ended = fold(samples[:30]), fold(samples)
    for page in HOST_PAGE_NAMES:
        for size in ((80, 24), (160, 48), (20, 5)):
            lines = draw_screen(running, View(page=page), *size).lines
            if page == "job" and size[0] > 20:
                assert any("data wait 75%" in "".join(part for part, _ in line) for line in lines)
                assert max(map(width_of, lines)) <= size[0]
    assert "320 samples/s" in "".join(part for line in host_text.summary(ended, [], 80) for part, _ in line)
    assert report(ended)["jobs"][0]["probe"]["samples_per_s"] == 320
