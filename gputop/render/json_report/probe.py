"""A job's `probe` in the JSON report: the whole run of its latest model after the warm-up, and its earlier models."""

from collections.abc import Sequence

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import Rank, Step, timing_of
from gputop.advisor.session.throughput import throughput
from gputop.render.json_values import Json, significant
from gputop.samples import EarlierModel, ProbeFacts

STEP_PARTS = ("data_wait", "forward", "backward", "optimizer", "other")
PEAKS = ("allocated_peak_bytes", "reserved_peak_bytes", "rss_peak_bytes")
TOTALS = ("allocator_retries", "out_of_memory_errors")
RANK_FACTS = ("pid", "rank", "gpu_uuid")
EARLIER_MODEL_FACTS = tuple(name for name in EarlierModel._fields if name in ProbeFacts._fields)
LATEST_MODEL_FACTS = tuple(name for name in ProbeFacts._fields if name not in (*RANK_FACTS, "earlier_models"))


def _timing(step: Step | None) -> Json:
    """Give the time of a mean step, each part's share of it, and the total of the pauses, if steps were timed."""
    return {
        "timed_steps": step.steps if step else 0,
        "step_s": significant(step.step_s) if step else None,
        **{f"{part}_pct": significant(step.pct(getattr(step, f"{part}_s"))) if step else None for part in STEP_PARTS},
        "paused_s": significant(step.paused_s * step.steps) if step and step.paused_s is not None else None,
    }


def _model(job: Job, session: Session, ranks: Sequence[Rank], fact_names: Sequence[str]) -> Json:
    """Describe one of the models that a job has run: its steps, timing, throughput and the settings in `fact_names`."""
    timing, facts = timing_of(ranks), ranks[0].facts
    return {
        "steps": ranks[0].counts.steps,
        **_timing(timing.step if timing else None),
        **{name: getattr(facts, name) for name in fact_names},
        "batch_shape": facts.batch_shape or None,
        **{name: significant(value) for name, value in throughput(session, job, ranks)._asdict().items()},
    }


def probe_of(job: Job, session: Session) -> Json | None:
    """Return what gputop's probe measured inside a PyTorch job, such as step times, or None if it had no probe."""
    if (log := job.steps) is None:
        return None
    ranks = log.overall()
    return {
        **_model(job, session, ranks, LATEST_MODEL_FACTS),
        "earlier_models": [
            _model(job, session, model_ranks, EARLIER_MODEL_FACTS) for model_ranks in log.earlier_models()
        ],
        **{name: log.most(name) for name in PEAKS},
        **{name: log.total(name) for name in TOTALS},
        "ranks": [
            {
                **{name: getattr(rank.facts, name) for name in RANK_FACTS},
                "steps": rank.counts.steps,
                **_timing(rank.step),
            }
            for rank in ranks
        ],
    }
