"""Whether the user pays for GPUs by the hour, and what time on them costs. Advice, reports and waste all use this."""

from collections.abc import Sequence

from gputop.advisor.session.track import GpuTrack
from gputop.config import Config

HOUR_S = 3600


def billing(config: Config, tracks: Sequence[GpuTrack], has_slurm_job: bool) -> str:
    """Return how those GPUs of one host are paid for: `rented`, `owned` or `allocation`.

    The config decides if it says. Otherwise a price that the user gave, or a provider's host, means rented. Slurm means
    an allocation. Desktop cards are taken to be owned, and any others to be rented.
    """
    if config.billing:
        return config.billing
    if any(track.host.rented_from or (track.price and not track.price.is_list_price) for track in tracks):
        return "rented"
    if has_slurm_job or any(track.host.slurm_job for track in tracks):
        return "allocation"
    all_desktop_cards = bool(tracks) and all(track.card and track.card.desktop for track in tracks)
    return "owned" if all_desktop_cards else "rented"


def hourly_price(track: GpuTrack, host_billing: str) -> float | None:
    """Return the dollars an hour that the user pays for a GPU, or None if it is not rented or has no known price."""
    return track.price.usd_per_hour if track.price and host_billing == "rented" else None


def cost_usd(seconds: float, usd_per_hour: float) -> float:
    return seconds * (usd_per_hour / HOUR_S)
