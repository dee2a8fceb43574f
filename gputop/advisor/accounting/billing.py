"""Whether the user pays for GPUs by the hour. Advice, pages and a fleet's waste all go by this one answer."""

from collections.abc import Sequence

from gputop.advisor.session.track import GpuTrack
from gputop.config import Config


def billing(config: Config, tracks: Sequence[GpuTrack], has_slurm_job: bool) -> str:
    """Return `rented`, `owned` or `allocation` for those GPUs of one host."""
    if config.billing:
        return config.billing
    if any(track.price and not track.price.is_list_price for track in tracks):
        return "rented"
    if has_slurm_job or any(track.host.slurm_job for track in tracks):
        return "allocation"
    return "owned" if tracks and all(track.card and track.card.desktop for track in tracks) else "rented"
