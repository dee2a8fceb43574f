"""The line of evidence that says what wasted GPU time has cost."""

from collections.abc import Sequence

from gputop.advisor.observation import Observation
from gputop.advisor.session.track import GpuTrack
from gputop.units import dollars, watt_hours


def describe_cost(observation: Observation, tracks: Sequence[GpuTrack], seconds: float, wasted_share: float = 1) -> str:
    """Return what `seconds` on these GPUs cost: in dollars if they are rented, or else in GPU-hours and energy.

    The cost per day assumes that `wasted_share` of the time goes on being wasted.
    """
    # In a log, each GPU is judged alone even if it seems to be one of a job's several ranks.
    is_one_of_several = len(observation.tracks) == 1 and len(tracks) < len(observation.ranks)
    subject = "on each GPU this" if is_one_of_several else "this"
    prices = [track.price for track in tracks if track.price]
    if observation.billing == "rented" and len(prices) == len(tracks):
        usd_per_hour = sum(price.usd_per_hour for price in prices)
        so_far, daily = dollars(usd_per_hour * seconds / 3600), dollars(24 * usd_per_hour * wasted_share)
        if any(price.is_list_price for price in prices):
            return f"{subject} has cost ~{so_far} so far, and ~{daily} a day at list prices"
        return f"{subject} has cost {so_far} so far, and {daily} a day"
    power_w = sum(track.last_reading.power_w or 0 for track in tracks)
    energy = f" and ~{watt_hours(power_w * seconds)}" if power_w else ""
    return f"{subject} has taken {len(tracks) * seconds / 3600:.2f} GPU-hours{energy} so far"
