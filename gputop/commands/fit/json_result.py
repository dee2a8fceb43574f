"""What gputop fit found, as JSON."""

from typing import Any, NamedTuple

from gputop.commands.fit.answer import Answer, OnCard, Unestimated, verdict_on
from gputop.estimate.memory.job import flags_for
from gputop.estimate.memory.margin import capacity_bytes, peak_range
from gputop.estimate.memory.peak import Memory
from gputop.estimate.models.shape import Shape

_DIMENSIONS = ("layers", "hidden", "heads", "kv_heads", "head_size", "mlp", "vocabulary", "experts", "active_experts")


class Subject(NamedTuple):
    """The model, and how it was looked at."""

    name: str
    shape: Shape | None  # None where the formula does not know its dimensions
    parameters: int | None
    trainable_parameters: int | None
    reads_tokens: bool  # if not, the recipe's length played no part
    traced: str | None  # what, as in "LlamaForCausalLM, 3 of 32 layers"
    notes: list[str]
    kept_cache_bytes: float = 0  # in generation, once the windows have dropped what lies outside them


def _peak(memory: Memory, method: str) -> dict[str, int]:
    return {name: round(value) for name, value in peak_range(memory, method)._asdict().items()}


def _card(each: OnCard) -> dict[str, Any]:
    return {
        "catalog_id": each.card.id,
        "name": each.card.label,
        "usable_bytes": round(capacity_bytes(each.card)),
        "fits": each.fits,
        "verdict": each.verdict,
        "reason": each.reason,
        "largest_batch": each.largest_batch,
        "lacks_precision": each.lacks,
        "usd_per_hour": each.price.usd_per_hour if each.price else None,
        "price_source": each.price.source if each.price else None,
    }


def _alternative(answer: Answer) -> dict[str, Any] | None:
    """Describe the job as it is if its open settings have their other values."""
    job, memory = answer.job, answer.heaviest_memory
    return job.heavier and {
        "flags": flags_for(job.heavier, job.open_settings),
        "peak_bytes": _peak(memory, answer.method),
        "needed_bytes": round(answer.heaviest_needed_bytes),
        "verdict": verdict_on(answer.cards[0].card, memory, answer.method, job.heavier.gpus),
    }


def _estimates(subject: Subject, answer: Answer) -> dict[str, Any]:
    return {
        "method": answer.method,
        "peak_bytes": _peak(answer.memory, answer.method),
        "parts": {name: round(value) for name, value in answer.memory._asdict().items()},
        "kept_kv_cache_bytes": round(subject.kept_cache_bytes),
        "overhead_bytes": round(answer.overhead_bytes),
        "needed_bytes": round(answer.needed_bytes),
        "alternative": _alternative(answer),
        "changes": [
            {
                "flags": change.flags(answer.job),
                "effect": "; ".join(change.effects),
                "peak_bytes": _peak(memory, answer.method),
            }
            for change, memory in answer.changes
        ],
    }


def _no_estimates(answer: Unestimated) -> dict[str, Any]:
    known = answer.least._asdict() if answer.least else {}
    states = {name: round(known[name]) for name in ("weights_bytes", "gradients_bytes", "optimizer_bytes") if known}
    unknown = ("method", "peak_bytes", "kept_kv_cache_bytes", "overhead_bytes", "needed_bytes", "alternative")
    return dict.fromkeys(unknown) | {"parts": dict.fromkeys(Memory._fields) | states, "changes": []}


def fit_report(subject: Subject, answer: Answer | Unestimated) -> dict[str, Any]:
    """`gpu` is the card that was named; of several, the cheapest that fits, or else the one that `changes` are for."""
    shape, recipe, first = subject.shape, answer.job.recipe, _card(answer.cards[0])
    return {
        "schema": "gputop.fit/1",
        "model": {
            "name": subject.name,
            "parameters": subject.parameters,
            "trainable_parameters": subject.trainable_parameters,
            "active_parameters": shape and shape.active_parameters,
            **{name: shape and getattr(shape, name) for name in (*_DIMENSIONS, "assumed")},
        },
        "recipe": recipe._asdict() | {"gpus": recipe.gpus, "seq_len": recipe.seq_len if subject.reads_tokens else None},
        "traced": subject.traced,
        **(_estimates(subject, answer) if isinstance(answer, Answer) else _no_estimates(answer)),
        "gpu": first["catalog_id"],
        **{name: first[name] for name in ("fits", "verdict", "reason", "largest_batch")},
        "gpus": [_card(each) for each in answer.cards],
        "notes": subject.notes,
    }
