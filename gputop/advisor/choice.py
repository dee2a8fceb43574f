"""The other cards that could take a job, and what each would do for it."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from gputop.advisor.advice import Advice, Estimate
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.predict import Workload, gpu_speedup
from gputop.catalog import Card, Price
from gputop.units import gib, percent

MEMORY_MARGIN = 1.1  # contexts and kernel workspaces differ between cards
UNDERUSED_UTIL_PCT = 70
UNDERUSED_SM_PCT = 50
WORKING_POWER_SHARE = 0.45  # 100% utilization at less of the power limit is waiting, or tiny kernels
SMALL_MEMORY_SHARE = 0.25
NVLINK_IN_USE_MIBS = 100


class Option(NamedTuple):
    card: Card
    speedup: Estimate
    price: Price | None
    cost: Estimate | None  # to finish the same work, over the present cost

    @property
    def effect(self) -> dict[str, Estimate]:
        return {"speedup": self.speedup} | ({"cost_factor": self.cost} if self.cost else {})

    def __str__(self) -> str:
        if self.price is None or self.cost is None:
            return f"{self.card.label}: {self.speedup.as_factor('the speed')}"
        return f"{self.card.label}: {self.price}, ~{self.speedup.value:.1f}× speed, ~{self.cost.value:.2f}× cost"


def recommendation(
    rule: str, seen: Observation, picks: Sequence[Option], best: Option, title: str, action: str, informed: bool
) -> Advice:
    """`informed` says that the rule had what it most needs to know, which is all that lifts its confidence."""
    return Advice(
        rule,
        "suggestion",
        title,
        _comparison(seen, picks, best),
        action,
        confidence="medium" if informed else "low",
        grade="counters" if seen.has_counters else "nvml",
        suggest={"catalog_id": best.card.id},
        effect=best.effect,
    )


def _comparison(seen: Observation, picks: Sequence[Option], best: Option) -> tuple[str, ...]:
    """The evidence for a pick, with the fastest alternative if that is much faster."""
    fastest = max(picks, key=lambda option: option.speedup.value)
    shown = [best, fastest] if fastest.speedup.value > 1.15 * best.speedup.value else [best]
    price = seen.tracks[0].price if best.cost else None
    dates = [each.date for each in (price, *(option.price for option in shown)) if price and each and each.date]
    present = f"this card: {price}" + (f"; list prices date from {min(dates)}" if dates else "")
    return (use_seen(seen), *([present] if price else []), *map(str, shown))


def is_underused(seen: Observation, earlier: Mapping[str, Advice]) -> bool:
    sm_active_pct = seen.mean("sm_active_pct")
    tensor_cores_idle = "precision" in earlier and earlier["precision"].actionable and sm_active_pct is not None
    return (
        (seen.util_pct or 0) < UNDERUSED_UTIL_PCT
        or (sm_active_pct is not None and sm_active_pct < UNDERUSED_SM_PCT)
        or tensor_cores_idle
        or (_draws_little(seen) and (seen.memory_peak_bytes or inf) < SMALL_MEMORY_SHARE * (seen.available_bytes or 0))
    )


def _draws_little(seen: Observation) -> bool:
    power_w, peak_w = seen.mean("power_w"), seen.tracks[0].power_peak_w
    return bool(power_w and peak_w and power_w < WORKING_POWER_SHARE * peak_w)


def is_saturated(seen: Observation, earlier: Mapping[str, Advice]) -> bool:
    return (seen.util_pct or 0) >= SATURATED_PCT and not _draws_little(seen) and not is_underused(seen, earlier)


def use_seen(seen: Observation) -> str:
    sm_active_pct = seen.mean("sm_active_pct")
    sms = "" if sm_active_pct is None else f", {percent(sm_active_pct)} of the SMs active"
    return f"{seen.load_seen}{sms}; memory peaked at {gib(seen.memory_peak_bytes)} GiB"


def choice_obstacle(rule: str, seen: Observation) -> Advice | None:
    if seen.slowed:
        return Advice(rule, "info", "Not compared while a card is slowed by heat or a power brake")
    if seen.card is None and len({track.gpu.device.name for track in seen.tracks}) > 1:
        return Advice(rule, "info", "The job runs on different kinds of card")
    if seen.card is None and seen.tracks[0].gpu.device.name is None:
        return Advice(rule, "info", "The log does not name the GPU", action="Name it with --gpu ID.")
    if seen.card is None:
        return Advice(
            rule, "info", "This GPU is not in the catalog", action="Add it: `gputop catalog --help` says how."
        )
    if seen.memory_peak_bytes is None:
        return Advice(rule, "info", "Without its memory use there is no telling which cards hold the job")
    if seen.billing != "rented" and not seen.config.available_gpus:
        whose = "your own" if seen.billing == "owned" else "a Slurm allocation"
        action = (
            "List the cards that you can get under available_gpus in the config. If you rent this one, give --price."
        )
        return Advice(rule, "info", f"No other cards to compare: this one is taken to be {whose}", action=action)
    return None


def options(seen: Observation, earlier: Mapping[str, Advice]) -> list[Option]:
    """The cards that the user can get, that hold the job, and that lack nothing that it may be using."""
    card, present_price, rented = seen.card, seen.tracks[0].price, seen.billing == "rented"
    if card is None:
        return []
    precision = "fp32" if "precision" in earlier and earlier["precision"].actionable else seen.stated_precision
    work = Workload(precision=precision, util_pct=seen.util_pct, sm_active_pct=seen.mean("sm_active_pct"))
    need_bytes, needs_nvlink = (seen.memory_peak_bytes or 0) * MEMORY_MARGIN, _may_use_nvlink(seen)
    found = []
    for card_id in seen.config.available_gpus or seen.catalog.cards:
        other = seen.catalog.cards[card_id]
        holds_it = other.usable_bytes >= need_bytes or other.memory_gb >= card.memory_gb
        if other == card or not holds_it or _lacks_precision(card, other, precision):
            continue
        price = seen.catalog.price(other) if rented else None
        if (needs_nvlink and not other.nvlink_gbs) or (rented and not price and not seen.config.available_gpus):
            continue
        if speedup := gpu_speedup(card, other, work):
            ratio = price.usd_per_hour / present_price.usd_per_hour if price and present_price else None
            cost = Estimate(ratio / speedup.value, ratio / speedup.high, ratio / speedup.low) if ratio else None
            found.append(Option(other, speedup, price, cost))
    return found


def _lacks_precision(card: Card, other: Card, precision: str | None) -> bool:
    peak = f"{precision if precision in ('bf16', 'fp16', 'fp8', 'tf32', 'fp32') else 'bf16'}_tflops"
    return bool(getattr(card, peak)) and not getattr(other, peak)


def _may_use_nvlink(seen: Observation) -> bool:
    """A log does not say whether its busy GPUs run one job."""
    several = len(seen.tracks) > 1 or (seen.job is None and sum(name != "idle" for name in seen.phases_on_host) > 1)
    traffic_mibs = seen.mean("nvlink_tx_mibs")
    has_links = bool(seen.card and seen.card.nvlink_gbs) and seen.tracks[0].gpu.health.nvlinks != 0
    return several and has_links and (traffic_mibs is None or traffic_mibs >= NVLINK_IN_USE_MIBS)
