"""Expected values are published speed ratios, limits of physics, or what a datasheet says."""

import math
from itertools import product

import pytest

from gputop.catalog import Card
from gputop.commandline import PRECISIONS
from gputop.estimate.speed import (
    FAMILIES,
    KINDS,
    Change,
    Workload,
    batch_speedup,
    gpu_speedup,
    memory_at_batch,
    memory_in_precision,
    power_cap_speedup,
    precision_speedup,
    scaling_speedup,
    slice_speedup,
    speedup,
)
from tests.support import GIB, catalog

CARDS = catalog().cards
A100, H100, H200, T4, V100 = (
    CARDS[name] for name in ("a100-sxm4-80gb", "h100-sxm5-80gb", "h200-sxm-141gb", "t4", "v100-sxm2-32gb")
)
BERT = Workload("train", "transformer", "bf16")
DECODING = Workload("llm-decode", "llm", "fp16")


def width(estimate):
    return estimate.high / estimate.low


def test_a_transformer_trains_about_twice_as_fast_on_an_h100_though_its_peak_is_3_2_times_an_a100s():
    gain = gpu_speedup(A100, H100, BERT)
    assert 1.5 < gain.value < 2.3 and gain.low < 2 < gain.high < 3.2


def test_going_there_and_back_changes_nothing():
    assert gpu_speedup(T4, H100, BERT).value * gpu_speedup(H100, T4, BERT).value == pytest.approx(1, 0.05)


def test_the_same_card_is_exactly_as_fast():
    assert gpu_speedup(A100, A100, BERT) == pytest.approx((1, 1, 1))


def test_decoding_follows_the_bandwidth_and_prefill_the_arithmetic():
    old, new = CARDS["rtx-3090"], CARDS["rtx-4090"]  # 1.08 times the bandwidth, 2.3 times the TFLOPS
    assert gpu_speedup(old, new, DECODING).value < 1.35
    assert gpu_speedup(old, new, DECODING._replace(kind="llm-prefill")).value > 1.5


def test_an_engine_that_was_not_measured_may_decode_at_the_full_bandwidth():
    assert gpu_speedup(H100, H200, DECODING._replace(precision="bf16")).high == pytest.approx(4800 / 3350)


def test_plain_fp32_gets_nothing_from_tensor_cores():
    plain = BERT._replace(precision="fp32", memory_bytes=8 * GIB)  # 19.5 against 15.7 TFLOPS; in fp16, 312 against 125
    assert gpu_speedup(V100, A100, plain).value < 1.5 < gpu_speedup(V100, A100, plain._replace(precision="fp16")).value


def test_a_job_that_leaves_the_gpu_waiting_hardly_cares_which_it_is():
    older = CARDS["a30"]
    assert gpu_speedup(A100, older, BERT._replace(util_pct=15)).value > 0.9
    assert gpu_speedup(A100, older, BERT._replace(util_pct=99)).value < 0.65


def test_a_waiting_job_is_not_promised_a_faster_host_with_a_newer_card():
    gain = gpu_speedup(A100, H100, BERT._replace(util_pct=20))
    assert gain.low < 1 and gain.value < 1.1 < gain.high


def test_a_few_idle_percent_do_not_cap_the_gain_of_a_faster_card():
    full, nearly = (gpu_speedup(A100, CARDS["b200"], BERT._replace(util_pct=pct)).value for pct in (100, 96))
    assert nearly > 0.85 * full


def test_tiny_kernels_are_seen_through_by_sm_activity():
    busy = BERT._replace(util_pct=100)
    assert gpu_speedup(A100, T4, busy._replace(sm_active_pct=10)).value > 2 * gpu_speedup(A100, T4, busy).value


def test_what_is_unknown_widens_the_range():
    assert width(gpu_speedup(A100, H100, Workload())) > width(gpu_speedup(A100, H100, BERT))


def test_a_card_that_no_one_measured_is_predicted_from_two_peaks():
    half = Card("mine", "RTX half", (), 24, bandwidth_gbs=504, fp32_tflops=41.3, fp16_tflops=82.6, fp8_tflops=165)
    assert 0.45 < gpu_speedup(CARDS["rtx-4090"], half, BERT).value < 0.7
    assert gpu_speedup(A100, half._replace(bandwidth_gbs=None), BERT) is None
    assert batch_speedup(half._replace(bandwidth_gbs=None), BERT, 2)


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_every_estimate_is_finite_and_within_its_range(kind):
    readings = [{}, {"util_pct": 0}, {"util_pct": 100}, {"sm_active_pct": 0}, {"batch": 10**9, "memory_bytes": 1}]
    questions = product((None, *FAMILIES), (None, *PRECISIONS), readings, (None, 1e-9, 1e9))
    cards = list(CARDS.values())
    for index, (family, precision, seen, factor) in enumerate(questions):
        change = Change(cards[index % len(cards)], PRECISIONS[index % 7], factor)
        estimate = speedup(cards[index * 5 % len(cards)], Workload(kind, family, precision, **seen), change)
        assert 0 < estimate.low <= estimate.value <= estimate.high < math.inf


def test_a_saturated_gpu_gains_little_from_a_larger_batch():
    assert 1 <= batch_speedup(A100, Workload(util_pct=98), 2).value < 1.11  # the most in 11 published doublings


def test_low_utilization_may_double_with_the_batch_or_not_move():
    gain = batch_speedup(None, Workload(util_pct=25), 2)
    assert gain.low <= 1 and 1.7 < gain.value <= 2 <= gain.high <= 2.2


def test_sm_activity_tells_more_about_a_batch_than_utilization():
    by_sms, by_util = (batch_speedup(A100, Workload(**{name: 15}), 2) for name in ("sm_active_pct", "util_pct"))
    assert by_sms.value > 1.7 and width(by_sms) < width(by_util)


def test_without_readings_a_small_batch_gains_and_a_large_one_does_not():
    small, large = (batch_speedup(V100, Workload("infer", "cnn", "fp16", batch), 2).value for batch in (1, 256))
    assert small > 1.9 and large < 1.15


def test_decoding_sequences_share_the_weights():
    assert batch_speedup(H100, DECODING._replace(batch=1, util_pct=100), 4).value > 3
    assert batch_speedup(H100, DECODING._replace(batch=512), 2).value < 1.2


def test_mixed_precision_gains_most_from_plain_fp32_and_nothing_without_tensor_cores():
    plain, tf32 = (precision_speedup(A100, BERT._replace(precision=p), "bf16").value for p in ("fp32", "tf32"))
    assert plain > 3.5 and 1.3 < tf32 < 2.2
    assert precision_speedup(CARDS["gtx-1080-ti"], BERT._replace(precision="fp32"), "fp16").value < 1.4


def test_mixed_precision_slows_a_cnn_that_waits_for_its_launches():
    assert precision_speedup(V100, Workload("infer", "cnn", "fp32", batch=1), "fp16").value < 1


@pytest.mark.parametrize(("card", "precision"), [(V100, "bf16"), (V100, "tf32"), (A100, "fp8"), (H100, "int4")])
def test_there_is_no_figure_for_what_a_card_lacks_or_no_one_measured(card, precision):
    assert precision_speedup(card, BERT._replace(precision="fp16"), precision) is None


def test_a_slice_is_between_its_share_and_the_whole_card():
    busy, light = (slice_speedup(A100, 3, BERT._replace(util_pct=pct)) for pct in (100, 10))
    assert 0.38 < busy.low <= busy.value < 0.55 and 0.9 < light.value <= light.high <= 1


def test_training_scales_nearly_in_proportion_and_one_decoding_stream_not_at_all():
    assert 7 < scaling_speedup(H100, 1, 8, BERT).value <= 8
    assert 0.5 <= scaling_speedup(H100, 8, 4, BERT).value < 0.55
    split = scaling_speedup(H100, 1, 4, DECODING)
    assert split.value < 1.1 and split.high == 4  # as replicas


def test_the_first_watts_cost_little_and_the_last_ones_much():
    speeds = [power_cap_speedup(V100, Workload(power_w=270), watts).value for watts in (300, 240, 180, 120)]
    assert speeds == sorted(speeds, reverse=True) and speeds[0] == 1 and speeds[1] > 0.93 and speeds[3] < 0.65


def test_a_power_cap_needs_the_draw_and_a_limit_that_was_measured():
    assert power_cap_speedup(V100, Workload(), 200) is None
    assert power_cap_speedup(V100, Workload(power_w=270), 50) is None


@pytest.mark.parametrize("kind", ["train", "infer"])
def test_the_memory_bound_lets_nearly_all_of_it_grow(kind):
    memory = memory_at_batch(Workload(kind, memory_bytes=10 * GIB), 2)
    assert 10 * GIB <= memory.low <= memory.value < memory.high and 19.6 * GIB < memory.high <= 20 * GIB


def test_half_the_batch_is_not_promised_to_free_anything():
    assert memory_at_batch(Workload(memory_bytes=10 * GIB), 0.5).high == 10 * GIB


def test_two_batches_give_a_line_and_a_tighter_bound():
    memory = memory_at_batch(Workload(batch=16, memory_bytes=10 * GIB), 2, earlier=(8, 9 * GIB))
    assert memory.value == pytest.approx(12 * GIB) and memory.high < 14 * GIB


def test_a_flat_line_is_an_allocators_pool_and_tightens_nothing():
    work = Workload(batch=16, memory_bytes=10 * GIB)
    assert memory_at_batch(work, 2, earlier=(8, 10 * GIB)) == memory_at_batch(work, 2)


def test_mixed_precision_usually_saves_memory_but_may_not():
    memory = memory_in_precision(Workload(memory_bytes=10 * GIB), "bf16")
    assert 5 * GIB < memory.value < 10 * GIB < memory.high


def test_unknown_memory_stays_unknown():
    assert memory_at_batch(Workload(), 2) is None and memory_in_precision(Workload(), "bf16") is None
