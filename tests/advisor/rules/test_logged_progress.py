"""What the rules, the tables and `diff` make of a job's logged steps and of its ending."""

import pytest

from gputop.commands.diff.compared_run import summarize_run
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.timeline import Timeline
from gputop.commands.diff.verdict import verdict_of
from gputop.render.json_report.host import report
from gputop.render.text_report.host import frame, summary
from gputop.render.view import View
from gputop.samples import Event, Origin
from gputop.samples.progress import JobProgress
from gputop.samples.settings import JobSettings, Setting
from gputop.scope import Scope
from scripts.simulate import H100, RTX4090, Work, level, simulate
from tests.support import acted_on, edited, fold


def training(seconds, card=H100, util_pct=95):
    return list(simulate(card, 1, [Work("python train.py", level(util_pct), level(9000), workers=0)], seconds))


def logged(samples, rate=2, stops_s=None, batch_size=None, **fields):
    """Return the samples with a job that logs a step every second, until `stops_s`."""
    samples, with_steps = list(samples), []
    for sample in samples:
        at_s = min(sample.time_s, samples[0].time_s + stops_s) if stops_s is not None else sample.time_s
        job = sample.processes[0].job
        step = round(1800 + rate * (at_s - samples[0].time_s))
        record = JobProgress(job, "train.log", step, 9000, None, at_s, rate, 5, True, 1, at_s)._replace(**fields)
        settings = (
            (JobSettings(job, settings=(Setting("batch_size", batch_size, "command line"),)),) if batch_size else ()
        )
        with_steps.append(sample._replace(progress=(record,), settings=settings))
    return with_steps


def ended(samples, ending, error=None, events=(), seconds=20):
    """Return the samples, followed by some from which the job has gone."""
    last = samples[-1]
    record = last.progress[0]._replace(ending=ending, error=error)
    gone = last._replace(processes=(), usage=(), placements=(), progress=(record,))
    after = [gone._replace(time_s=last.time_s + second) for second in range(1, seconds)]
    return [*samples, after[0]._replace(events=events), *after[1:]]


def text_of(lines):
    return "\n".join("".join(text for text, _ in line) for line in lines)


def test_time_left_and_cost_follow_the_rate_and_the_price():
    session = fold(logged(training(0)[:1]), Origin(usd_per_hour=3))
    progress = report(session)["jobs"][0]["progress"]
    assert (progress["remaining_s"]["value"], progress["usd_to_finish"]["value"]) == (3600, 3)
    assert "Step 1,800 of 9,000   2.00 steps/s   ~60 min left   ~$3.00 to finish" in text_of(summary(session, [], 100))
    assert "20%, ~60 min left" in text_of(frame(session, View(), [], 78))


def attached(samples):
    return fold(samples, Origin(attached_pid=samples[0].processes[0].pid))


@pytest.mark.parametrize(("ending", "words"), [("finished", "It finished"), ("unknown", "How it ended is unknown")])
def test_the_summary_says_how_an_attached_job_ended(ending, words):
    assert words in text_of(summary(attached(ended(logged(training(30)), ending)), [], 100))


def test_an_attached_job_without_steps_is_told_a_likely_reason():
    assert "python -u" in text_of(summary(attached(training(30)), [], 100))
    assert "python -u" not in text_of(summary(attached(logged(training(30))), [], 100))


def test_an_owned_gpu_costs_nothing_to_finish_and_no_progress_gives_no_column():
    assert report(fold(logged(training(3, RTX4090))))["jobs"][0]["progress"]["usd_to_finish"] is None
    assert "Progress" not in text_of(frame(fold(training(3)), View(), [], 120))


def test_a_log_that_counts_samples_has_steps_only_with_a_known_batch():
    samples = training(0)[:1]
    assert report(fold(logged(samples, counts="samples")))["jobs"][0]["progress"] is None
    progress = report(fold(logged(samples, rate=100, counts="samples", batch_size=50)))["jobs"][0]["progress"]
    assert (progress["step"], progress["total_steps"], progress["steps_per_s"]) == (36, 180, 2)


def test_another_gpu_is_priced_for_this_job():
    advice = acted_on(fold(logged(training(60, util_pct=30))))
    assert any(line.startswith("to finish this job: ~59 min and ~$") for line in advice["gpu-downgrade"].evidence)


def asleep_from(seconds, samples):
    return edited(samples, lambda at_s: {"util_pct": 0, "power_w": 70, "cpu_pct": 0} if at_s >= seconds else {})


def test_a_job_on_one_gpu_whose_steps_have_stopped_has_hung():
    session = fold(logged(asleep_from(30, training(320)), stops_s=30))
    assert any(line.startswith("its last logged step, 1,860, was at") for line in acted_on(session)["hang"].evidence)
    assert "hung at 20%" in text_of(frame(session, View(), [], 120))
    assert report(session)["jobs"][0]["progress"]["remaining_s"] is None


def test_a_job_on_no_gpu_that_stopped_before_gputop_began_has_hung():
    samples = [sample._replace(gpus=(), placements=()) for sample in asleep_from(0, training(20))]
    origin = Origin(attached_pid=samples[0].processes[0].pid)
    assert "hang" in acted_on(fold(logged(samples, stops_s=-600), origin))


@pytest.mark.parametrize(
    "fields",
    [{}, {"stops_s": 30, "longest_gap_s": None}, {"stops_s": 30, "longest_gap_s": 200}, {"stops_s": 30, "step": 9000}],
    ids=["moving", "buffered", "logs seldom", "finished"],
)
def test_an_idle_gpu_alone_is_no_hang(fields):
    assert "hang" not in acted_on(fold(logged(asleep_from(30, training(320)), **fields)))


def test_a_nan_loss_is_a_warning():
    assert "1,700" in acted_on(fold(logged(training(6), nan_since_step=1700)))["nan-loss"].evidence[0]


@pytest.mark.parametrize(
    ("ending", "error", "events", "title"),
    [
        ("exception", "pkg.DataError: bad", (), "The job died of DataError"),
        ("exception", "RuntimeError: CUDA out of memory.", (), "The job died: CUDA ran out of memory"),
        ("killed", None, (), "The job was killed by SIGKILL"),
        ("killed", None, (Event("oom-kill"),), "The job was killed: the host ran out of memory"),
        ("finished", None, (Event("oom-kill"),), None),
        ("cancelled", None, (), None),
        ("unknown", None, (), None),
        (None, None, (), None),
    ],
)
def test_a_death_stays_among_the_current_advice_even_when_gpus_are_chosen(ending, error, events, title):
    samples = Scope(only=[0]).narrow_all(iter(ended(logged(training(5)), ending, error, events)), past_job_end=True)
    current = fold(samples).findings.current
    assert next((found.advice.title for found in current if found.advice.rule == "job-died"), None) == title


def test_a_death_is_withdrawn_if_a_late_line_shows_that_the_job_was_cancelled():
    samples = ended(logged(training(5)), "stopped-short", seconds=3)
    assert "job-died" in acted_on(fold(samples))
    late = samples[-1].progress[0]._replace(ending="cancelled")
    assert "job-died" not in acted_on(fold([*samples, samples[-1]._replace(progress=(late,))]))


def compared(*runs):
    summaries = []
    for samples in runs:
        session, timeline = fold([]), Timeline()
        for sample in samples:
            session.add(sample)
            timeline.add(session)
        summaries.append(summarize_run(session, timeline))
    return Comparison.of(*summaries)


def test_diff_compares_logged_steps_and_minds_the_batch():
    samples = training(40)
    assert verdict_of(compared(logged(samples, rate=2), logged(samples, rate=4))).outcome == "better"
    larger_batch = compared(logged(samples, rate=4, batch_size=8), logged(samples, rate=2, batch_size=32))
    assert larger_batch.speed.relative_change == pytest.approx(1)
    assert not compared(logged(samples), samples).has_speed
