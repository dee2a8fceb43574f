import pytest

from gputop.samples import Origin, Placement, Process, Usage
from scripts.make_demos import FP32, PRETRAIN, STARVED
from scripts.simulate import A100, H100, RTX4090, T4, Work, level, ramp, simulate, square
from tests.support import acted_on, catalog, fold, remarks, without_processes

SMALL = Work("python train.py --batch-size 32", level(42), level(2330), power=0.3)
SATURATED = Work("python train.py", level(98), level(13000))


def watch(model, *works, seconds=60, origin=None, seed=0, **config):
    gpus = 1 + max(index for work in works for index in work.gpus)
    return fold(simulate(model, gpus, works, seconds, seed=seed), origin, **config)


def test_pegged_workers_get_a_worker_count_and_hold_back_the_sizing_advice():
    advice = acted_on(watch(A100, STARVED, seconds=90))
    assert list(advice) == ["input-starved"]
    assert (advice["input-starved"].severity, advice["input-starved"].paste) == ("warning", "--workers 6")
    assert advice["input-starved"].effect["speedup"].high == pytest.approx(1 / 0.38, rel=0.12)


def test_more_workers_are_not_advised_when_the_workers_rest():
    advice = acted_on(watch(A100, STARVED._replace(worker_cpu_pct=5), seconds=90))["input-starved"]
    assert advice.suggest == {"cause": "unknown"} and "unknown" in advice.title


def test_too_few_cores_are_named_before_more_workers():
    samples = simulate(A100, 1, [STARVED], 90)
    confined = (s._replace(usage=tuple(usage._replace(cores=2) for usage in s.usage)) for s in samples)
    assert "CPU cores" in acted_on(fold(confined))["input-starved"].action


def test_a_low_even_load_is_starved_if_the_workers_are_pegged():
    assert list(acted_on(watch(A100, SMALL._replace(worker_cpu_pct=97, main_cpu_pct=20)))) == ["input-starved"]


def test_a_bare_log_still_shows_starvation():
    work = STARVED._replace(util_pct=square(97, 2.3, 0.35))
    assert "input-starved" in acted_on(fold(without_processes(simulate(A100, 1, [work], 120))))


def test_a_small_batch_gets_a_number_that_fits():
    suggest = acted_on(watch(A100, SMALL))["batch-size"].suggest
    assert (suggest["batch_factor"], suggest["batch_size"]) == (4, 128)
    assert 128 < suggest["largest_batch_size"] < 32 * 81920 / 2330
    assert acted_on(watch(A100, SMALL._replace(memory_mib=level(30_000))))["batch-size"].suggest["batch_size"] == 64
    assert "No room" in remarks(watch(A100, SMALL._replace(memory_mib=level(60_000))))["batch-size"].title


def test_the_bound_remembers_an_earlier_peak():
    evaluated = SMALL._replace(memory_mib=lambda t: 60_000 if 5 < t < 9 else 2330)
    assert "batch-size" not in acted_on(watch(A100, evaluated))
    joined_later = beside_a_neighbour(simulate(A100, 1, [evaluated], 60), lambda t: 30_000 * (t > 12))
    assert fold(joined_later).observations[0].memory_peak_bytes == 60_000 * 2**20


def test_an_unknown_batch_gets_a_factor_and_the_flag_makes_it_a_number():
    work = SMALL._replace(command="python train.py")
    assert acted_on(watch(A100, work))["batch-size"].suggest == {"batch_factor": 4}
    assert acted_on(watch(A100, work, origin=Origin(batch_size=10)))["batch-size"].suggest["batch_size"] == 40


def test_counters_settle_the_precision():
    session = watch(H100, FP32)
    assert acted_on(session)["precision"].suggest == {"precision": "bf16"}
    assert "batch-size" in remarks(session)


@pytest.mark.parametrize("work", [FP32._replace(fp32=0.03, bus=0.9), FP32._replace(util_pct=level(60)), SATURATED])
def test_decoding_a_light_load_and_busy_tensor_cores_get_no_precision_advice(work):
    assert "precision" not in acted_on(watch(H100, work))


def test_without_counters_precision_is_conditional_until_it_is_stated():
    assert remarks(watch(A100, SATURATED))["precision"].title.startswith("If ")
    stated = Origin(precision="fp32")
    assert acted_on(watch(A100, SATURATED, origin=stated))["precision"].suggest == {"precision": "bf16"}
    assert acted_on(watch(T4, SATURATED, origin=stated))["precision"].suggest == {"precision": "fp16"}
    gtx = T4._replace(name="NVIDIA GeForce GTX 1660 Ti")
    assert "no tensor cores" in remarks(watch(gtx, SATURATED, origin=stated))["precision"].title


@pytest.mark.parametrize("memory_mib", [6000, 30_000, 55_000])
def test_a_downgrade_holds_the_job_keeps_bf16_and_costs_less(memory_mib):
    work = SMALL._replace(command="python x.py --bf16", memory_mib=level(memory_mib), sm_active=0.4)
    advice = acted_on(watch(H100, work))["gpu-downgrade"]
    card = catalog().cards[advice.suggest["catalog_id"]]
    assert card.memory_gb * 1024 > 1.1 * memory_mib and card.bf16_tflops
    assert advice.effect["cost_factor"].high < 1


def test_tiny_kernels_at_full_utilization_are_underuse_not_saturation():
    advice = acted_on(watch(A100, SMALL._replace(util_pct=level(98), power=0.2)))
    assert "gpu-downgrade" in advice and "gpu-upgrade" not in advice


def test_a_job_that_uses_nvlink_keeps_it():
    advice = acted_on(watch(H100, SMALL._replace(gpus=(0, 1), launcher="torchrun x.py")))["gpu-downgrade"]
    assert catalog().cards[advice.suggest["catalog_id"]].nvlink_gbs


def test_a_low_price_of_ones_own_ends_the_case_for_moving():
    assert "Stay" in remarks(watch(H100, SMALL, origin=Origin(usd_per_hour=0.2)))["gpu-downgrade"].title


def test_a_saturated_card_gets_a_faster_one_and_never_both_directions():
    advice = acted_on(watch(T4, SATURATED))
    assert advice["gpu-upgrade"].effect["speedup"].low > 1 and "gpu-downgrade" not in advice


def test_an_owned_card_is_compared_only_with_those_that_the_user_lists():
    assert "your own" in remarks(watch(RTX4090, SATURATED))["gpu-upgrade"].title
    listed = acted_on(watch(RTX4090, SATURATED, available_gpus=("t4", "h200-sxm-141gb")))["gpu-upgrade"]
    assert listed.suggest == {"catalog_id": "h200-sxm-141gb"} and "cost_factor" not in listed.effect


def test_a_leak_is_caught_early_with_the_time_left_and_stays_on_record():
    leak = SATURATED._replace(memory_mib=lambda t: 12288 + 40 * t, end_s=290)
    left = acted_on(watch(RTX4090, leak, seconds=30))["memory-pressure"].effect["time_to_full_s"]
    assert left.value == pytest.approx((24084 - 12288) / 40 - 30, abs=5)
    pressure, cause = (f.advice for f in watch(RTX4090, leak, seconds=400).findings.all if f.advice.actionable)
    assert (pressure.severity, pressure.title) == ("critical", "The job probably ran out of memory")
    assert cause.rule == "memory-leak" and "2.3 GiB a minute" in cause.title


@pytest.mark.parametrize(
    "work",
    [
        SATURATED._replace(memory_mib=level(23_500)),
        SATURATED._replace(memory_mib=lambda t: 12_000 if t < 60 else 23_000),
        SATURATED._replace(memory_mib=lambda t: 23_000 - 15_000 * 0.85**t),
        SATURATED._replace(memory_mib=ramp(23_000, 80), util_pct=lambda t: 4 if t < 80 else 97),
    ],
    ids=["high and flat", "a step", "levelling off", "loading weights"],
)
def test_healthy_memory_is_no_pressure(work):
    assert "memory-pressure" not in acted_on(watch(RTX4090, work, seconds=200))


@pytest.mark.parametrize("seed", range(4))
def test_a_healthy_job_with_warm_up_and_evaluations_gets_no_warning(seed):
    session = watch(H100, PRETRAIN._replace(noise_pct=2 + 2 * seed), seconds=500, seed=seed)
    assert set(acted_on(session)) <= {"gpu-upgrade"} and session.phase_of(*session.jobs.values()) == "steady"


def test_a_short_slow_spell_in_a_long_job_is_not_taken_for_its_load():
    work = SATURATED._replace(util_pct=lambda t: 35 if 600 < t < 680 else 98)
    assert "batch-size" not in acted_on(watch(A100, work, seconds=800))


def test_servers_and_shared_gpus_get_a_reason_instead_of_advice():
    served = watch(A100, STARVED._replace(command="python /bin/vllm serve m"), seconds=90)
    assert not acted_on(served) and "vLLM" in remarks(served)["batch-size"].title
    shared = watch(A100, SMALL, SMALL)
    assert not acted_on(shared) and "shared" in remarks(shared)["batch-size"].title


def test_an_idle_notebook_beside_a_job_does_not_silence_the_advice():
    session = fold(beside_a_neighbour(simulate(A100, 1, [SMALL], 60), level(2000)))
    (finding,) = (f for f in session.findings.current if f.advice.rule == "batch-size")
    assert finding.advice.actionable and session.job(finding.job).root.command == SMALL.command


def test_a_new_job_does_not_inherit_the_last_ones_advice():
    session = watch(A100, STARVED._replace(end_s=100), SATURATED._replace(start_s=100), seconds=160)
    ended = [f for f in session.findings.all if f.advice.rule == "input-starved" and f.advice.actionable]
    assert [f.until_s - session.began_s for f in ended] == [pytest.approx(100, abs=3)]
    assert "Not the limit" in remarks(session)["input-starved"].title


def test_advice_on_a_noisy_job_near_a_threshold_is_one_finding():
    session = watch(A100, SMALL._replace(util_pct=level(50), noise_pct=20), seconds=900)
    assert sum(f.advice.rule == "batch-size" and f.advice.actionable for f in session.findings.all) == 1


def test_a_muted_rule_is_silent_but_still_holds_back_what_it_explains():
    assert not acted_on(watch(A100, STARVED, seconds=90, mute=("input-starved",)))


def test_a_long_recurring_evaluation_gets_no_advice_meant_for_a_small_job():
    work = SATURATED._replace(util_pct=lambda t: 98 if t % 600 < 420 else 35)
    assert set(acted_on(watch(A100, work, seconds=2400))) == {"gpu-upgrade", "pause-overhead"}


def test_the_mean_does_not_lock_on_to_a_period_equal_to_the_interval():
    session = watch(A100, SMALL._replace(util_pct=square(95, 1, 0.39)))
    assert session.tracks[0].util_pct.value == pytest.approx(38, abs=2)


@pytest.mark.parametrize(
    "memory", [ramp(61_000, 40), lambda t: 30_000 + 400 * min(t, 50)], ids=["start-up", "retracted"]
)
def test_growth_that_levels_off_leaves_no_warning_on_record(memory):
    assert "memory-pressure" not in acted_on(watch(A100, SATURATED._replace(memory_mib=memory), seconds=200))


def beside_a_neighbour(samples, its_mib):
    """A resting process that holds memory on the same GPU."""
    for t, sample in enumerate(samples):
        (gpu,), held = sample.gpus, round(its_mib(t)) * 2**20
        used, free = gpu.reading.memory_used_bytes + held, gpu.reading.memory_free_bytes - held
        yield sample._replace(
            gpus=(gpu._replace(reading=gpu.reading._replace(memory_used_bytes=used, memory_free_bytes=free)),),
            processes=(*sample.processes, Process(77, "other", "python other.py")),
            usage=(*sample.usage, Usage(77)),
            placements=(*sample.placements, Placement(77, 0, held, 0)),
        )


def test_a_neighbours_memory_is_not_blamed_on_the_job():
    leaking = fold(beside_a_neighbour(simulate(A100, 1, [SMALL], 60), lambda t: 50_000 + 100 * t))
    assert "pid 77" in acted_on(leaking)["memory-pressure"].action
    advice = acted_on(fold(beside_a_neighbour(simulate(A100, 1, [SMALL], 60), level(75_000))))
    assert advice["batch-size"].suggest["batch_size"] == 64 and "pid 77" in " ".join(advice["batch-size"].evidence)
    assert catalog().cards[advice["gpu-downgrade"].suggest["catalog_id"]].memory_gb < 80


def test_counters_overrule_the_command_line_and_other_programs_get_no_pytorch_advice():
    assert "asks for bf16" in acted_on(watch(H100, FP32._replace(command="python x.py --bf16")))["precision"].title
    assert {"precision", "batch-size"}.isdisjoint(acted_on(watch(H100, FP32._replace(command="./gmx mdrun"))))


def test_gradient_accumulation_keeps_the_global_batch():
    work = SMALL._replace(command="python train.py --per_device_train_batch_size 4 --gradient_accumulation_steps 6")
    advice = acted_on(watch(A100, work))["batch-size"]
    assert advice.paste == "--per_device_train_batch_size 12 --gradient_accumulation_steps 2"


def test_a_second_batch_size_tightens_the_bound():
    first = SMALL._replace(command="python train.py --batch-size 16", memory_mib=level(50_000), end_s=60)
    second = SMALL._replace(memory_mib=level(52_000), start_s=70)
    assert "No room" in remarks(watch(A100, second, seconds=130))["batch-size"].title
    suggest = acted_on(watch(A100, first, second, seconds=130))["batch-size"].suggest
    assert 64 <= suggest["batch_size"] <= suggest["largest_batch_size"] < (81_440 - 48_000) / 125
    other_script = first._replace(command="python other.py --batch-size 16", memory_mib=level(50_000))
    assert "No room" in remarks(watch(A100, other_script, second, seconds=130))["batch-size"].title


def test_tf32_and_fp8_are_offered_only_where_the_card_has_them():
    stated = Origin(precision="fp32")
    assert "set_float32_matmul_precision" in acted_on(watch(A100, SATURATED, origin=stated))["precision"].paste
    assert "matmul_precision" not in acted_on(watch(T4, SATURATED, origin=stated))["precision"].paste
    in_bf16 = SATURATED._replace(command="python train.py --bf16")
    assert remarks(watch(H100, in_bf16))["precision"].suggest == {"precision": "fp8"}
    assert not remarks(watch(A100._replace(counters=True), in_bf16))["precision"].suggest


def test_a_slow_leak_is_a_leak_long_before_it_is_pressure():
    advice = acted_on(watch(A100, SATURATED._replace(memory_mib=lambda t: 20_000 + 20 * (t // 4)), seconds=300))
    assert "memory-pressure" not in advice
    assert advice["memory-leak"].effect["time_to_full_s"].value == pytest.approx((81_440 - 21_500) / 5, rel=0.1)


def test_a_leak_that_stopped_stays_on_record_but_a_cache_that_is_freed_never_was_one():
    stopped = SATURATED._replace(memory_mib=lambda t: 20_000 + 20 * min(t, 600))
    assert "memory-leak" in acted_on(watch(A100, stopped, seconds=900))
    cache = SATURATED._replace(memory_mib=lambda t: 40_000 + 200 * (t % 100))
    assert set(acted_on(watch(A100, cache, seconds=590))) <= {"gpu-upgrade"}


def test_a_forecast_that_proves_false_is_withdrawn_however_long_it_stood():
    cache = SATURATED._replace(memory_mib=lambda t: 40_000 + 160 * (t % 200))
    assert set(acted_on(watch(A100, cache, seconds=590))) <= {"gpu-upgrade"}


def test_inference_is_not_told_about_learning_rates_nor_to_autocast_a_tiny_batch():
    evaluation = SMALL._replace(command="python eval.py --batch-size 1 --precision fp32")
    assert "learning rate" not in acted_on(watch(A100, evaluation))["batch-size"].action
    assert "precision" not in acted_on(watch(A100, evaluation._replace(util_pct=level(98))))
