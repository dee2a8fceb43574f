"""A PCIe link or NVLinks that carry less than they should. An idle GPU slows its link, so only load counts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gputop.advisor.advice import SEVERITIES, Advice, Severity
from gputop.advisor.observation import Observation
from gputop.advisor.session.hardware import Link, is_in_idle_state, uses_pcie
from gputop.advisor.session.history import mean
from gputop.advisor.session.track import GpuTrack
from gputop.units import count, gpus_are, percent, rate

RULE = "link-degraded"
UNUSED_LINK_SHARE = 0.02  # a link that is in use for less of the time than this cannot cost the job more than that
BUSY_LINK_SHARE = 0.3
TRAFFIC_S = 30  # traffic is averaged over this long
MANY_REPLAYS = 60  # in a minute: a healthy link repeats a few packets a day
GBS_PER_NVLINK = {"Ampere": 50, "Hopper": 50, "Blackwell": 100}


class LinkProblem(NamedTuple):
    """One thing that is wrong with a link of one GPU."""

    gpu: int
    severity: Severity
    state: str  # follows "GPU 2 is"
    evidence: tuple[str, ...]
    is_nvlink: bool = False


def link_degraded(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report the most severe problem with the links of the job's GPUs."""
    readable = (track for track in observation.tracks if track.gpu.status == "ok")
    problems = [problem for track in readable for problem in _link_problems(track, observation)]
    if not problems:
        return None
    worst = min(problems, key=lambda problem: SEVERITIES.index(problem.severity))
    gpus = tuple(sorted({problem.gpu for problem in problems if problem.severity == worst.severity}))
    title = f"{gpus_are(problem.gpu for problem in problems if problem.state == worst.state)} {worst.state}"
    advice = Advice(RULE, worst.severity, title, worst.evidence, gpus=gpus, title_names_gpus=True)
    if not advice.actionable:
        return advice._replace(title=f"{title}, which is enough for this job")
    if observation.billing == "owned":
        action = "Reseat the card, and check its slot, riser and bridge."
    else:
        action = "Move the job off this node, or have the card reset and reseated."
    if worst.is_nvlink:
        paste = f"nvidia-smi nvlink -s -i {gpus[0]}"
    else:
        paste = f"nvidia-smi -q -i {gpus[0]} | grep -A 20 'Link Info'"
    return advice._replace(action=action, paste=paste, confidence="high")


def _link_problems(track: GpuTrack, observation: Observation) -> Iterator[LinkProblem]:
    """Yield a GPU's problems: a slow PCIe link, errors on that link, and NVLinks that are down."""
    same_model = [other for other in observation.surroundings.tracks if other.gpu.device.name == track.gpu.device.name]
    if uses_pcie(track.gpu.device):
        if slow := _slow_pcie(track, same_model, observation.time_s):
            yield slow
        if (replays := track.hardware.recent_replays(observation.time_s)) >= MANY_REPLAYS:
            evidence = f"{count(replays, 'packet')} sent again in a minute"
            yield LinkProblem(track.index, "warning", "on a PCIe link with errors", (evidence,))
    active, expected = track.gpu.health.nvlinks, _expected_nvlinks(track, same_model)
    if active is not None and active < expected:
        state, evidence = f"missing {count(expected - active, 'NVLink')}", f"{active} of {expected} NVLinks are up"
        yield LinkProblem(track.index, "warning", state, (evidence,), is_nvlink=True)


def _slow_pcie(track: GpuTrack, same_model: Sequence[GpuTrack], time_s: float) -> LinkProblem | None:
    """Return a problem if a GPU's PCIe link under load is slower than its rating, or else None.

    If the driver gives no rating, the best link seen on the host's GPUs of the `same_model` stands in for it.
    """
    link, device = track.hardware.link, track.gpu.device
    if link is None or link == (device.max_pcie_gen, device.max_pcie_width):
        return None
    best_seen = max(filter(None, (other.hardware.best_link for other in same_model)), key=lambda best: best.mibs)
    rated = Link(device.max_pcie_gen or best_seen.gen, device.max_pcie_width or best_seen.width)
    if link.mibs >= rated.mibs or (link.width >= rated.width and _saves_power(track)):
        return None
    evidence = [f"under load it carries {percent(100 * link.mibs / rated.mibs)} of what {rated} would"]
    used_share = None
    if (traffic_mibs := _traffic_mibs(track, time_s)) is not None:
        used_share = traffic_mibs / link.mibs
        evidence.append(f"the job moves {rate(traffic_mibs)} over it, of at most {rate(link.mibs)}")
    was_seen_faster = best_seen.mibs > link.mibs
    if was_seen_faster:
        evidence.append(f"{'it' if track.hardware.best_link != link else 'another GPU here'} was seen at {best_seen}")
    severity = _severity(link.is_far_below(rated), was_seen_faster, used_share)
    return LinkProblem(track.index, severity, f"on PCIe {link}", tuple(evidence))


def _saves_power(track: GpuTrack) -> bool:
    """Return whether the GPU is in an idle state, which lowers its PCIe generation. A pinned clock may show it."""
    if track.gpu.health.pstate is None:
        return track.hardware.pinned_at_s == track.read_at_s
    return is_in_idle_state(track.gpu.health)


def _traffic_mibs(track: GpuTrack, time_s: float) -> float | None:
    """Return the traffic over PCIe in its busier direction. Only that toward the GPU has a history to average."""
    inward_mibs = mean(track.history.since("pcie_rx_mibs", time_s - TRAFFIC_S))
    return None if inward_mibs is None else max(inward_mibs, track.last_reading.pcie_tx_mibs or 0)


def _severity(is_far_below: bool, was_seen_faster: bool, used_share: float | None) -> Severity:
    """Return how serious a slow PCIe link is.

    `is_far_below` says that it is far below its rating, and `was_seen_faster` that this GPU or one like it had a faster
    link. `used_share` is the part of its capacity that the job uses, if that is known.
    """
    if used_share is not None and used_share < UNUSED_LINK_SHARE:
        return "info"
    is_busy = used_share is not None and used_share >= BUSY_LINK_SHARE
    if is_far_below or (was_seen_faster and is_busy):
        return "warning"
    return "suggestion" if was_seen_faster or is_busy else "info"


def _expected_nvlinks(track: GpuTrack, same_model: Sequence[GpuTrack]) -> int:
    """Return how many NVLinks a GPU should have up, judging by the catalog and by the host's GPUs of its model."""
    most_on_host, card = max(other.hardware.most_nvlinks for other in same_model), track.card
    if not most_on_host:  # a virtual machine with one GPU may get no links at all
        return 0
    if card and "sxm" in card.id and card.architecture in GBS_PER_NVLINK:  # a baseboard connects every link
        return max(most_on_host, round((card.nvlink_gbs or 0) / GBS_PER_NVLINK[card.architecture]))
    return most_on_host if track.hardware.most_nvlinks else 0  # bridges may join only some of the PCIe cards
