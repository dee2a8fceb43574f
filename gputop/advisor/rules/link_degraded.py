"""A PCIe link or NVLinks that carry less than they should. An idle card slows its link, so only load counts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gputop.advisor.advice import SEVERITIES, Advice, Severity
from gputop.advisor.observation import Observation
from gputop.advisor.session.hardware import Link, uses_pcie
from gputop.advisor.session.history import mean
from gputop.advisor.session.track import GpuTrack
from gputop.units import count, gpus_are, percent, rate

RULE = "link-degraded"
UNUSED_LINK_SHARE = 0.02  # a link that is in use for less of the time than this cannot cost the job more than that
BUSY_LINK_SHARE = 0.3
TRAFFIC_S = 30
MANY_REPLAYS = 60  # a minute: a healthy link repeats a few packets a day
NVLINKS = {"Ampere": 50, "Hopper": 50, "Blackwell": 100}  # GB/s for each link


class Trouble(NamedTuple):
    severity: Severity
    state: str  # follows "GPU 2 is"
    evidence: tuple[str, ...]
    is_nvlink: bool = False


def link_degraded(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    found = [
        (trouble, track.index)
        for track in seen.tracks
        if track.gpu.status == "ok"
        for trouble in _troubles(track, seen)
    ]
    if not found:
        return None
    worst = min((trouble for trouble, _ in found), key=lambda trouble: SEVERITIES.index(trouble.severity))
    gpus = sorted({index for trouble, index in found if trouble.severity == worst.severity})
    title = f"{gpus_are([index for trouble, index in found if trouble.state == worst.state])} {worst.state}"
    if worst.severity == "info":
        return Advice(
            RULE,
            "info",
            f"{title}, which is enough for this job",
            worst.evidence,
            gpus=tuple(gpus),
            title_names_gpus=True,
        )
    return Advice(
        RULE,
        worst.severity,
        title,
        worst.evidence,
        "Reseat the card, and check its slot, riser and bridge."
        if seen.billing == "owned"
        else "Move the job off this node, or have the card reset and reseated.",
        f"nvidia-smi nvlink -s -i {gpus[0]}"
        if worst.is_nvlink
        else f"nvidia-smi -q -i {gpus[0]} | grep -A 20 'Link Info'",
        confidence="high",
        gpus=tuple(gpus),
        title_names_gpus=True,
    )


def _troubles(track: GpuTrack, seen: Observation) -> Iterator[Trouble]:
    twins = [other for other in seen.around.tracks if other.gpu.device.name == track.gpu.device.name]
    if uses_pcie(track.gpu.device):
        if slow := _slow_pcie(track, twins, seen.time_s):
            yield slow
        if (replays := track.hardware.recent_replays(seen.time_s)) >= MANY_REPLAYS:
            resent = f"{count(replays, 'packet')} sent again in a minute"
            yield Trouble("warning", "on a PCIe link with errors", (resent,))
    active, full = track.gpu.health.nvlinks, _full_nvlinks(track, twins)
    if active is not None and active < full:
        evidence = (f"{active} of {full} NVLinks are up",)
        yield Trouble("warning", f"missing {count(full - active, 'NVLink')}", evidence, is_nvlink=True)


def _slow_pcie(track: GpuTrack, twins: Sequence[GpuTrack], time_s: float) -> Trouble | None:
    link, device = track.hardware.link, track.gpu.device
    if link is None or link == (device.max_pcie_gen, device.max_pcie_width):
        return None
    seen_links = [other.hardware.best_link for other in twins if other.hardware.best_link]
    best_seen = max(seen_links, key=lambda each: each.mibs)
    rated = Link(device.max_pcie_gen or best_seen.gen, device.max_pcie_width or best_seen.width)
    if link.mibs >= rated.mibs:
        return None
    traffic_mibs = _traffic_mibs(track, time_s)
    evidence = [f"under load it carries {percent(100 * link.mibs / rated.mibs)} of what {rated} would"]
    if traffic_mibs is not None:
        evidence.append(f"the job moves {rate(traffic_mibs)} over it, of at most {rate(link.mibs)}")
    odd = best_seen.mibs > link.mibs
    if odd:
        evidence.append(f"{'it' if track.hardware.best_link != link else 'another GPU here'} was seen at {best_seen}")
    used_share = None if traffic_mibs is None else traffic_mibs / link.mibs
    return Trouble(_severity(link.is_far_below(rated), odd, used_share), f"on PCIe {link}", tuple(evidence))


def _traffic_mibs(track: GpuTrack, time_s: float) -> float | None:
    """Return the traffic over PCIe in its busier direction. Only that toward the GPU has a history to average."""
    inward_mibs = mean(track.history.since("pcie_rx_mibs", time_s - TRAFFIC_S))
    return None if inward_mibs is None else max(inward_mibs, track.last_reading.pcie_tx_mibs or 0)


def _severity(is_far_below: bool, was_seen_faster: bool, used_share: float | None) -> Severity:
    """Grade a slow link. `used_share` is the part of its capacity that the job uses, if that is known."""
    if used_share is not None and used_share < UNUSED_LINK_SHARE:
        return "info"
    is_busy = used_share is not None and used_share >= BUSY_LINK_SHARE
    if is_far_below or (was_seen_faster and is_busy):
        return "warning"
    return "suggestion" if was_seen_faster or is_busy else "info"


def _full_nvlinks(track: GpuTrack, twins: Sequence[GpuTrack]) -> int:
    """Bridges join only some PCIe cards, and a virtual machine with one GPU may get no links. A baseboard has all."""
    own, card = track.hardware.most_nvlinks, track.card
    if not card or "sxm" not in card.id or card.architecture not in NVLINKS:
        return own if not own else max(other.hardware.most_nvlinks for other in twins)
    on_host = max(other.hardware.most_nvlinks for other in twins)
    return on_host and max(on_host, round((card.nvlink_gbs or 0) / NVLINKS[card.architecture]))
