"""A job's `probe` in the JSON report: the whole run of its latest model after the warm-up, and its earlier models."""

from collections.abc import Sequence
from typing import Any

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import Rank, Step, pace_of
from gputop.advisor.session.throughput import throughput
from gputop.render.json_values import significant
from gputop.samples import EarlierModel, ProbeFacts

SHARES = ("data_wait", "forward", "backward", "optimizer", "other")
PEAKS = ("allocated_peak_bytes", "reserved_peak_bytes", "rss_peak_bytes")
TOTALS = ("allocator_retries", "out_of_memory_errors")
OF_ONE_RANK = ("pid", "rank", "gpu_uuid")
OF_AN_EARLIER_MODEL = tuple(name for name in EarlierModel._fields if name in ProbeFacts._fields)
OF_THE_LATEST_MODEL = tuple(name for name in ProbeFacts._fields if name not in (*OF_ONE_RANK, "earlier_models"))


def _timing(step: Step | None) -> dict[str, Any]:
    shares = {f"{name}_pct": step and step.pct(getattr(step, f"{name}_s")) for name in SHARES}
    paused_s = None if step is None or step.paused_s is None else step.paused_s * step.steps
    timing = {"timed_steps": step.steps if step else 0, "step_s": step and step.step_s, **shares, "paused_s": paused_s}
    return {name: significant(value) for name, value in timing.items()}


def _model(job: Job, session: Session, ranks: Sequence[Rank], fact_names: Sequence[str]) -> dict[str, Any]:
    pace, facts = pace_of(ranks), ranks[0].facts
    return {
        "steps": ranks[0].counts.steps,
        **_timing(pace and pace.step),
        **{name: getattr(facts, name) for name in fact_names},
        "batch_shape": facts.batch_shape or None,
        **{name: significant(value) for name, value in throughput(session, job, ranks)._asdict().items()},
    }


def probe_of(job: Job, session: Session) -> dict[str, Any] | None:
    if (log := job.steps) is None:
        return None
    ranks = log.overall()
    return {
        **_model(job, session, ranks, OF_THE_LATEST_MODEL),
        "earlier_models": [_model(job, session, each, OF_AN_EARLIER_MODEL) for each in log.earlier_models()],
        **{name: log.most(name) for name in PEAKS},
        **{name: log.total(name) for name in TOTALS},
        "ranks": [
            {
                **{name: getattr(rank.facts, name) for name in OF_ONE_RANK},
                "steps": rank.counts.steps,
                **_timing(rank.step),
            }
            for rank in ranks
        ],
    }
