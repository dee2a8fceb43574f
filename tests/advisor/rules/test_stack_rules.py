"""The rules that read stacks, on simulated jobs whose steps are given as the time in each place."""

from itertools import accumulate, chain, cycle, islice

import pytest

from gputop.render.json_report.host import report
from gputop.render.profile import profile_pane
from gputop.samples import Origin
from gputop.samples.stacks import JobStacks, Place
from scripts.simulate import A100, Work, level, simulate
from tests.support import acted_on, edited, finding, fold, probed, remarks

FORWARD, BACKWARD = Place("net.py", 7, "forward", "model"), Place("train.py", 30, "main", "model", "torch.backward")
ITEM = Place("train.py", 31, "main", "sync", ".item()")
LOG, TOKENIZE = Place("train.py", 5, "log_metrics"), Place("data.py", 88, "tokenize")
NEXT_BATCH = Place("train.py", 28, "main", "loader-wait", "DataLoader")
GET_ITEM = Place("data.py", 12, "__getitem__", "loading")
ALL_REDUCE = Place("train.py", 40, "main", "collective", "all_reduce")
SAVE = Place("train.py", 50, "save_checkpoint", "saving")


def record_of(job, pid, places_by_ms, **fields):
    places = tuple(dict.fromkeys(places_by_ms))
    indices = tuple(places.index(place) for place in places_by_ms[::10])
    return JobStacks(
        job, pid, age_ms=2000, samples=100, places=places, span_places=indices, spans_ms=(10,) * 200, **fields
    )


def session_of(step, on_cpu=False, worker=None, first=(), seconds=30):
    """Return the session of a job that repeats `step` after `first`. Each is a list of (place, ms, GPU is busy)."""
    each_ms = ((place, is_busy) for place, ms, is_busy in chain(first, cycle(step)) for _ in range(ms))
    places, are_busy = zip(*islice(each_ms, 1000 * seconds))
    busy_ms = [0, *accumulate(are_busy)]
    samples = []
    for second, sample in enumerate(simulate(A100, 1, [Work("python train.py", level(50), level(9000))], seconds)):
        ends_ms = range(max(1000 * second - 800, 200), 1000 * second + 1, 200)
        levels = tuple((busy_ms[end] - busy_ms[end - 200]) // 2 for end in ends_ms)
        reading = sample.gpus[0].reading._replace(util_samples_pct=levels, util_samples_age_ms=0)
        sample = sample._replace(gpus=(sample.gpus[0]._replace(reading=reading),))
        pid, job = sample.processes[0][:2]
        if second and second % 2 == 0:
            stacks = [record_of(job, pid, places[1000 * second - 2000 : 1000 * second], wakeups=second)]
            stacks += [record_of(job, pid, [worker] * 2000, is_worker=True)] if worker else []
            sample = sample._replace(stacks=tuple(stacks))
        samples.append(sample._replace(gpus=(), placements=()) if on_cpu else sample)
    return fold(samples, Origin(attached_pid=pid))


def named_line(session):
    advice = acted_on(session).get("host-bound")
    return advice and "{file}:{line}".format(**advice.suggest)


@pytest.mark.parametrize("scale", [1, 17], ids=["steps that blur", "steps that the driver resolves"])
class TestOnAGpu:
    def test_a_stall_is_named_with_its_share_and_replaces_the_guess(self, scale):
        session = session_of([(FORWARD, 10 * scale, 1), (ITEM, 50 * scale, 1), (LOG, 40 * scale, 0)])
        lines = {line["line"]: line for line in report(session)["jobs"][0]["profile"]["lines"]}
        assert named_line(session) == "train.py:5" and "input-starved" not in acted_on(session)
        assert (lines[5]["share_pct"], lines[5]["gpu_waits_pct"]) == pytest.approx((40, 40), abs=3)
        assert lines[31]["gpu_waits_pct"] < 2
        assert acted_on(session)["host-bound"].effect["speedup"].high == pytest.approx(1 / 0.6, abs=0.1)

    def test_waiting_for_a_busy_gpu_and_work_behind_its_queue_are_no_stalls(self, scale):
        assert not named_line(session_of([(FORWARD, 10 * scale, 1), (TOKENIZE, 40 * scale, 1), (ITEM, 50 * scale, 1)]))

    def test_of_a_hidden_line_and_a_smaller_stall_the_stall_is_named(self, scale):
        step = [(FORWARD, 10 * scale, 1), (TOKENIZE, 50 * scale, 1), (ITEM, 20 * scale, 1), (LOG, 20 * scale, 0)]
        assert named_line(session_of(step)) == "train.py:5"

    def test_a_gpu_that_idles_while_the_model_launches_kernels_has_no_line(self, scale):
        assert not named_line(session_of([(FORWARD, 70 * scale, 0), (BACKWARD, 30 * scale, 1)]))


def test_on_the_cpu_time_outside_the_model_is_the_stall():
    assert named_line(session_of([(FORWARD, 60, 0), (LOG, 40, 0)], on_cpu=True)) == "train.py:5"
    assert not named_line(session_of([(FORWARD, 90, 0), (LOG, 10, 0)], on_cpu=True))


@pytest.mark.parametrize("on_cpu", [False, True])
def test_one_long_preparation_is_no_stall(on_cpu):
    assert not named_line(session_of([(FORWARD, 100, 1)], on_cpu, first=[(FORWARD, 3000, 1), (TOKENIZE, 14000, 0)]))


def test_a_wait_for_workers_is_named_by_their_line():
    session = session_of([(FORWARD, 60, 1), (NEXT_BATCH, 40, 0)], worker=GET_ITEM)
    pane = ["".join(text for text, _ in line).split() for line in profile_pane(session, session.all_jobs[0], 80, 5)]
    assert named_line(session) == "data.py:12"
    assert [words[:3] for words in pane[1:]] == [["40%", "train.py:28", "main,"], ["100%", "workers:", "data.py:12"]]


def test_a_refusal_is_said_once_with_its_remedy():
    samples = list(simulate(A100, 1, [Work("python train.py", level(95), level(9000))], 10))
    refusal = JobStacks(samples[0].processes[0].job, refusal="yama")
    document = report(fold(sample._replace(stacks=(refusal,)) for sample in samples))
    assert document["jobs"][0]["profile"] is None
    assert ["ptrace_scope=0" in note and "gputop run" in note for note in document["notes"]] == [True]


def ranks_session(places, seconds=40, cpu_pct=0, wakes=False):
    """Return the session of a job on no GPU. Each rank stands in its place, or alternates if it is given a list."""
    work = Work("python train.py", level(0), level(9000), range(len(places)), workers=0, launcher="torchrun train.py")
    samples = []
    for second, sample in enumerate(
        edited(simulate(A100, len(places), [work], seconds), lambda _: {"cpu_pct": cpu_pct})
    ):
        stacks = [
            record_of(sample.processes[0].job, placed.pid, (place * 1000 if type(place) is list else [place] * 2000))
            for placed, place in zip(sample.placements, places)
        ]
        stacks = [record._replace(wakeups=second if wakes else 1) for record in stacks]
        if type(places[0]) is list:
            stacks[0] = stacks[0]._replace(places=tuple(places[0]), span_places=(0, 1) * 100)
        samples.append(sample._replace(gpus=(), placements=(), stacks=tuple(stacks) if second % 2 else ()))
    return fold(samples, Origin(attached_pid=samples[0].processes[0].pid))


@pytest.mark.parametrize(
    ("places", "odd", "waits"),
    [
        ([ALL_REDUCE, TOKENIZE], "rank 1", "rank 0 waits for it in all_reduce, at train.py:40"),
        (
            [BACKWARD, BACKWARD, TOKENIZE, BACKWARD],
            "rank 2",
            "ranks 0-1,3 wait for it in torch.backward, at train.py:30",
        ),
    ],
)
def test_a_deadlock_is_reported_early_with_the_odd_rank_and_its_line(places, odd, waits):
    advice = finding(ranks_session(places), "hang").advice
    assert (advice.title, advice.evidence[0]) == (
        f"Restart from the last checkpoint: {odd} is stuck in data.py:88",
        waits,
    )


@pytest.mark.parametrize(
    ("places", "options"),
    [
        ([ALL_REDUCE, SAVE], {}),
        ([LOG, ALL_REDUCE], {}),
        ([ALL_REDUCE, TOKENIZE], {"cpu_pct": 100}),
        ([ALL_REDUCE, TOKENIZE], {"wakes": True}),
        ([[FORWARD, ITEM], ALL_REDUCE], {"seconds": 400}),
    ],
    ids=["a save", "rank 0 reports", "a busy rank", "slow steps", "a long evaluation"],
)
def test_ranks_that_wait_for_one_at_work_get_only_a_remark(places, options):
    session = ranks_session(places, **options)
    assert "hang" not in acted_on(session) and remarks(session)["hang"].title.startswith("The other ranks wait")


@pytest.mark.parametrize(
    ("padded", "excess", "cause"), [(70, 60, "fixed-length"), (40, 0, "mixed-lengths"), (10, 0, None)]
)
def test_much_padding_is_reported_with_its_cause(padded, excess, cause):
    counts = {"mask_tokens": 100, "padding_tokens": padded, "excess_padding_tokens": excess}
    samples = simulate(A100, 1, [Work("python train.py", level(95), level(9000))], 10)
    advice = acted_on(fold(probed(samples, totals=lambda _: counts))).get("padding")
    assert (advice and advice.suggest["cause"]) == cause
