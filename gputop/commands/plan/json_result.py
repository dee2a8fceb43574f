"""Build the JSON report of `gputop plan`."""

from typing import Any

from gputop.commands.plan.answer import Plan, PlanAnswer
from gputop.commands.plan.request import PlanRequest
from gputop.estimate.memory.margin import capacity_bytes
from gputop.render.json_values import estimate_json, significant

SIGNIFICANT_DIGITS = 6


def _plan_json(plan: Plan) -> dict[str, Any]:
    """Describe one plan: its estimates, its settings and each of its pipeline stages."""
    layout, recipe = plan.layout, plan.layout.recipe
    return {
        "tokens_per_s": estimate_json(plan.speed.tokens_per_s, significant, SIGNIFICANT_DIGITS),
        "time_s": estimate_json(plan.time_s, significant, SIGNIFICANT_DIGITS),
        "cost_usd": estimate_json(plan.cost_usd, significant, SIGNIFICANT_DIGITS),
        "gpu_hours": estimate_json(plan.gpu_hours, significant, SIGNIFICANT_DIGITS),
        "usd_per_hour": round(layout.usd_per_hour or 0, 4) if plan.cost_usd else None,
        "fits": plan.fits,
        "gpus": recipe.gpus,
        "machines": layout.machines,
        **{name: getattr(recipe, name) for name in ("data", "tensor", "pipeline", "sharding", "checkpointing")},
        "batch_size": recipe.batch,
        "accumulation": recipe.accumulation,
        "global_batch": layout.global_batch,
        "exchange_pct": round(100 * plan.speed.communication_share, 1),
        "unmeasured": list(plan.speed.unmeasured),
        "stages": [
            {
                "catalog_id": node.card.id,
                "gpus": layout.width,
                "layers": layers,
                "link": node.link,
                "network_gbits": node.network_gbits if layout.machines > 1 else None,
                "price_source": node.price.source if node.price and plan.cost_usd else None,
                "price_date": node.price.date if node.price and plan.cost_usd else None,
                "needed_bytes": round(needed_bytes),
                "usable_bytes": round(capacity_bytes(node.card)),
            }
            for node, layers, needed_bytes in zip(layout.nodes, layout.layers, plan.needed_bytes)
        ],
    }


def unknown_report(model: str, parameters: int | None, reason: str) -> dict[str, Any]:
    """Return the JSON report for a model whose memory cannot be estimated, so that no plan was searched for."""
    estimates = ("tokens_per_s", "time_s", "cost_usd", "pick", "plain", "soonest", "cheapest", "too_large")
    return {
        "schema": "gputop.plan/1",
        "model": model,
        "parameters": parameters,
        "fits": None,
        "verdict": "unknown",
        "reason": reason,
        **dict.fromkeys(("within_limits", *estimates)),
        **{name: [] for name in ("front", "would_fit_with", "notes")},
    }


def plan_report(request: PlanRequest, answer: PlanAnswer) -> dict[str, Any]:
    """Return the whole JSON report. `front` is the Pareto front of time and cost, and `pick` the recommended plan.

    The top-level estimates are the pick's. If the flags describe one layout and it does not fit, they are that one's.
    """
    shape, job, front = request.speed_model.shape, request.space.job, [_plan_json(plan) for plan in answer.front]
    pick, too_large = (_plan_json(plan) if plan else None for plan in (answer.pick, answer.too_large))
    return {
        "schema": "gputop.plan/1",
        "simulated": request.simulated,
        "model": shape.name,
        "parameters": shape.parameters,
        **{name: getattr(job, name) for name in ("mode", "precision", "mixed", "images", "seq_len")},
        "tokens": round(request.tokens),
        "budget_usd": request.budget_usd,
        "deadline_s": request.deadline_s,
        "calibrated": request.calibration_layout is not None,
        "ranked_by": "cost_usd" if request.space.in_dollars else "gpu_hours",
        "fits": None if answer.reason else bool(front),
        "verdict": answer.verdict,
        "reason": answer.reason,
        "within_limits": answer.within_limits,
        **{name: (pick or too_large or {}).get(name) for name in ("tokens_per_s", "time_s", "cost_usd")},
        "pick": pick,
        "plain": _plan_json(answer.data_parallel_pick) if answer.data_parallel_pick else None,
        "soonest": front[0] if front else None,
        "cheapest": front[-1] if front else None,
        "front": front,
        "too_large": too_large,
        "would_fit_with": list(answer.remedies),
        "notes": list(request.notes),
    }
