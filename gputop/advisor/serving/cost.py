"""What a million tokens cost at the load that was seen, idle time included."""

from typing import NamedTuple

from gputop.advisor.serving.log import ServerLog
from gputop.advisor.serving.traffic import Traffic
from gputop.advisor.session.session import Session


class TokenCost(NamedTuple):
    """The cost of a million tokens. It is unknown without tokens, or if the server's GPUs are unknown or shared."""

    usd_per_million_output_tokens: float | None = None
    usd_per_million_tokens: float | None = None  # of prompts and output together
    gpu_hours_per_million_output_tokens: float | None = None
    gpu_hours_per_million_tokens: float | None = None
    at_list_price: bool = False


def token_cost(session: Session, log: ServerLog, traffic: Traffic) -> TokenCost:
    """Return what a million tokens of this traffic cost in GPU-hours, and in dollars if the GPUs are rented."""
    job = session.job(log.job_id)
    tracks = session.tracks_of(job) if job else []
    if not job or not tracks or not session.has_own_gpus(job):
        return TokenCost()
    output_tokens, prompt_tokens = traffic.output_tokens, traffic.prompt_tokens
    all_tokens = None if output_tokens is None or prompt_tokens is None else output_tokens + prompt_tokens
    prices = [track.price for track in tracks if track.price]
    is_paid = session.billing == "rented" and len(prices) == len(tracks)
    usd_per_hour = sum(price.usd_per_hour for price in prices) if is_paid else None
    return TokenCost(
        _per_million(output_tokens, traffic.seconds, usd_per_hour),
        _per_million(all_tokens, traffic.seconds, usd_per_hour),
        _per_million(output_tokens, traffic.seconds, len(tracks)),
        _per_million(all_tokens, traffic.seconds, len(tracks)),
        at_list_price=is_paid and any(price.is_list_price for price in prices),
    )


def _per_million(tokens: int | None, seconds: float, cost_per_hour: float | None) -> float | None:
    """Return the cost of a million tokens, if `tokens` of them took `seconds`."""
    if not tokens or cost_per_hour is None:
        return None
    return 1e6 * seconds / 3600 / tokens * cost_per_hour
