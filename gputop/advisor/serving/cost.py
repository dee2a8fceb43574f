"""What a million tokens cost at the load that was seen, idle time included."""

from typing import NamedTuple

from gputop.advisor.serving.log import ServerLog
from gputop.advisor.serving.traffic import Traffic
from gputop.advisor.session.session import Session


class TokenCost(NamedTuple):
    """Unknown without tokens, and unless the server has known GPUs to itself."""

    usd_per_million_output_tokens: float | None = None
    usd_per_million_tokens: float | None = None  # of prompts and output together
    gpu_hours_per_million_output_tokens: float | None = None
    gpu_hours_per_million_tokens: float | None = None
    at_list_price: bool = False


def token_cost(session: Session, log: ServerLog, traffic: Traffic) -> TokenCost:
    job = session.job(log.job_id)
    tracks = session.tracks_of(job) if job else []
    if not job or not tracks or not session.has_own_gpus(job):
        return TokenCost()
    output, prompt = traffic.output_tokens, traffic.prompt_tokens
    tokens = (output, None if output is None or prompt is None else output + prompt)
    hours = [1e6 * traffic.seconds / 3600 / each if each else None for each in tokens]
    prices = [track.price for track in tracks if track.price]
    is_paid = session.billing == "rented" and len(prices) == len(tracks)
    usd = [each * sum(price.usd_per_hour for price in prices) if each and is_paid else None for each in hours]
    gpu_hours = [each and each * len(tracks) for each in hours]
    return TokenCost._make([*usd, *gpu_hours, is_paid and any(price.is_list_price for price in prices)])
