"""Build the JSON report of `gputop fit`."""

from typing import Any

from gputop.commands.fit.answer import CardVerdict, FitAnswer, ModelSummary, NoEstimate, verdict_on
from gputop.estimate.memory.job import flags_for
from gputop.estimate.memory.margin import capacity_bytes, peak_range
from gputop.estimate.memory.peak import Memory

_DIMENSIONS = ("layers", "hidden", "heads", "kv_heads", "head_size", "mlp", "vocabulary", "experts", "active_experts")


def _peak_json(memory: Memory, method: str) -> dict[str, int]:
    """Return a peak as its value, low and high, in whole bytes."""
    return {name: round(value) for name, value in peak_range(memory, method)._asdict().items()}


def _card_json(verdict: CardVerdict) -> dict[str, Any]:
    return {
        "catalog_id": verdict.card.id,
        "name": verdict.card.label,
        "usable_bytes": round(capacity_bytes(verdict.card)),
        "fits": verdict.fits,
        "verdict": verdict.verdict,
        "reason": verdict.reason,
        "largest_batch": verdict.largest_batch,
        "lacks_precision": verdict.missing_precision,
        "usd_per_hour": verdict.price.usd_per_hour if verdict.price else None,
        "price_source": verdict.price.source if verdict.price else None,
    }


def _heavier_recipe_json(answer: FitAnswer) -> dict[str, Any] | None:
    """Describe the job if each setting that the user did not give, such as --mixed, takes its heavier value.

    Return None if the user gave every such setting.
    """
    job, memory = answer.job, answer.heaviest_memory
    if job.heavier is None:
        return None
    return {
        "flags": flags_for(job.heavier, job.open_settings),
        "peak_bytes": _peak_json(memory, answer.method),
        "needed_bytes": round(answer.heaviest_needed_bytes),
        "verdict": verdict_on(answer.cards[0].card, memory, answer.method, job.heavier.gpus),
    }


def _estimate_fields(summary: ModelSummary, answer: FitAnswer) -> dict[str, Any]:
    """Return the report's fields about the estimated memory."""
    return {
        "method": answer.method,
        "peak_bytes": _peak_json(answer.memory, answer.method),
        "parts": {name: round(value) for name, value in answer.memory._asdict().items()},
        "kept_kv_cache_bytes": round(summary.final_cache_bytes),
        "overhead_bytes": round(answer.overhead_bytes),
        "needed_bytes": round(answer.needed_bytes),
        "alternative": _heavier_recipe_json(answer),
        "changes": [
            {
                "flags": change.flags(answer.job),
                "effect": "; ".join(change.effects),
                "peak_bytes": _peak_json(memory, answer.method),
            }
            for change, memory in answer.changes
        ],
    }


def _no_estimate_fields(answer: NoEstimate) -> dict[str, Any]:
    """Return the report's fields about memory as nulls, except for the parts that the lower bound gives."""
    parts: dict[str, int | None] = dict.fromkeys(Memory._fields)
    if answer.lower_bound:
        for name in ("weights_bytes", "gradients_bytes", "optimizer_bytes"):
            parts[name] = round(getattr(answer.lower_bound, name))
    unknown = ("method", "peak_bytes", "kept_kv_cache_bytes", "overhead_bytes", "needed_bytes", "alternative")
    return dict.fromkeys(unknown) | {"parts": parts, "changes": []}


def fit_report(summary: ModelSummary, answer: FitAnswer | NoEstimate) -> dict[str, Any]:
    """Return the whole report. Its top-level verdict is for the best card: the cheapest that fits, or the nearest."""
    shape, recipe, best = summary.shape, answer.job.recipe, _card_json(answer.cards[0])
    return {
        "schema": "gputop.fit/1",
        "model": {
            "name": summary.name,
            "parameters": summary.parameters,
            "trainable_parameters": summary.trainable_parameters,
            "active_parameters": shape.active_parameters if shape else None,
            **{name: getattr(shape, name) if shape else None for name in (*_DIMENSIONS, "assumed")},
        },
        "recipe": recipe._asdict() | {"gpus": recipe.gpus, "seq_len": recipe.seq_len if summary.reads_tokens else None},
        "traced": summary.traced,
        **(_estimate_fields(summary, answer) if isinstance(answer, FitAnswer) else _no_estimate_fields(answer)),
        "gpu": best["catalog_id"],
        **{name: best[name] for name in ("fits", "verdict", "reason", "largest_batch")},
        "gpus": [_card_json(verdict) for verdict in answer.cards],
        "notes": summary.notes,
    }
