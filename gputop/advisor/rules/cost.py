"""The line of evidence that says what wasted GPU time has cost."""

from collections.abc import Sequence

from gputop.advisor.accounting.billing import cost_usd
from gputop.advisor.observation import Observation
from gputop.advisor.session.track import GpuTrack
from gputop.units import dollars, watt_hours


def rent_text(observation: Observation, tracks: Sequence[GpuTrack], seconds: float) -> str | None:
    """Return the rent for `seconds` on these GPUs, such as "~$2.45", or None unless all are rented at a known price."""
    prices = [track.price for track in tracks if track.price]
    if observation.billing != "rented" or len(prices) < len(tracks):
        return None
    rent = dollars(cost_usd(seconds, sum(price.usd_per_hour for price in prices)))
    return f"~{rent}" if _has_list_price(tracks) else rent


def _has_list_price(tracks: Sequence[GpuTrack]) -> bool:
    return any(track.price and track.price.is_list_price for track in tracks)


def describe_cost(observation: Observation, tracks: Sequence[GpuTrack], seconds: float, wasted_share: float = 1) -> str:
    """Return what `seconds` on these GPUs cost: in dollars if they are rented, or else in GPU-hours and energy.

    The cost per day assumes that `wasted_share` of the time goes on being wasted.
    """
    # In a log, each GPU is judged alone even if it seems to be one of a job's several ranks.
    is_one_of_several = len(observation.tracks) == 1 and len(tracks) < len(observation.ranks)
    subject = "on each GPU this" if is_one_of_several else "this"
    if so_far := rent_text(observation, tracks, seconds):
        daily = rent_text(observation, tracks, 24 * 3600 * wasted_share)
        at_list_prices = " at list prices" if _has_list_price(tracks) else ""
        return f"{subject} has cost {so_far} so far, and {daily} a day{at_list_prices}"
    power_w = sum(track.last_reading.power_w or 0 for track in tracks)
    energy = f" and ~{watt_hours(power_w * seconds)}" if power_w else ""
    return f"{subject} has taken {len(tracks) * seconds / 3600:.2f} GPU-hours{energy} so far"
