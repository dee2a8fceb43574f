"""What the heat map says about each host, and the order of the hosts on it."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from gputop import units
from gputop.advisor.accounting.accounts import Account
from gputop.advisor.accounting.ledger import GpuTime
from gputop.advisor.advice import SEVERITIES, Severity, at_least
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.host import FleetHost
from gputop.advisor.observation import joint_phase
from gputop.advisor.session.track import GpuTrack
from gputop.render.advice import is_worth_showing
from gputop.render.fleet.figures import FleetTick, status_word_of
from gputop.render.fleet.notices import cause_of
from gputop.render.fleet.view import FleetView

WASTE_STEP_PCT = 10  # waste is rounded to this for sorting, so that a smaller change does not move a host


class Tile(NamedTuple):
    """What the heat map shows of one host, as a tile or as a row."""

    member: FleetHost
    severity: Severity | None
    flagged: dict[int, Severity]  # by index, its GPUs with a warning or worse
    users: str
    state: str
    short_state: str  # for a narrow map: a word for each finding, or the cause of its silence. It may be empty
    now: GpuTime
    searchable_text: str  # what the filter looks in


class _HostState(NamedTuple):
    """The fields of a `Tile` that say how its host is doing."""

    severity: Severity | None
    text: str
    short_text: str = ""


def _make_tile(tick: FleetTick, member: FleetHost) -> Tile:
    """Return what the heat map shows of one host. One that does not answer shows no findings, as they may be stale."""
    findings = list(filter(is_worth_showing, member.findings.current)) if member.is_answering else []
    job_keys = dict.fromkeys(key for meter in member.meters.values() for key in meter.jobs)
    jobs = [tick.fleet.accounts.jobs[key] for key in job_keys]
    state = _host_state(member, findings, jobs)
    users = ",".join(dict.fromkeys(job.user for job in jobs if job.user))
    job_names = (f"{job.name} {job.slurm_job or ''}" for job in jobs)
    models = {track.label for track in member.tracks}
    return Tile(
        member=member,
        severity=state.severity,
        flagged=_flagged_gpus(findings),
        users=users,
        state=state.text,
        short_state=state.short_text,
        now=tick.waste.hosts[member.name].now,
        searchable_text=" ".join([member.name, users, state.text, state.short_text, *job_names, *models]),
    )


def _flagged_gpus(findings: Sequence[Finding]) -> dict[int, Severity]:
    """Return the worst severity of each GPU that has a warning or worse. `findings` begin with the most severe."""
    flagged: dict[int, Severity] = {}
    for finding in findings:
        if at_least(finding.advice.severity, "warning"):
            for index in finding.gpus:
                flagged.setdefault(index, finding.advice.severity)
    return flagged


def _host_state(member: FleetHost, findings: Sequence[Finding], jobs: Sequence[Account]) -> _HostState:
    """Return the most important thing to say about a host.

    That is the first that applies of: it does not answer, its worst finding, some of its GPUs do not answer, its jobs
    wait for a straggler on some host, or else what its GPUs are doing.
    """
    if member.host.work_has_left or not member.is_answering:
        return _absent_host_state(member)
    if findings:
        worst = findings[0].advice
        title = worst.title_without_host or worst.title  # its row names the host
        return _HostState(worst.severity, title, ", ".join(dict.fromkeys(map(status_word_of, findings))))
    unread_gpus = [track.index for track in member.tracks if track.gpu.status != "ok"]
    if unread_gpus and not member.host.may_omit_gpus:  # under Prometheus, a healthy GPU may drop out of the samples
        return _HostState("warning", f"{units.gpus_are(unread_gpus)} not answering")
    if slow_host := _slow_host(jobs):
        return _HostState(None, f"waits for {slow_host}")
    activity = _activity(member)
    return _HostState(None, f"{activity}, {len(unread_gpus)} unseen" if unread_gpus else activity)


def _absent_host_state(member: FleetHost) -> _HostState:
    """Return the state of a host that sends no readings. That is no problem if the watched job has merely left it."""
    host = member.host
    if host.work_has_left:
        return _HostState(None, host.reason or "")
    status = f"{host.status} {units.elapsed(member.silent_s)}"
    text, short_text = (f"{status}: {why}" if why else status for why in (host.reason, cause_of(host.reason)))
    return _HostState("info" if host.status == "connecting" else "warning", text, short_text)


def _slow_host(jobs: Sequence[Account]) -> str | None:
    """Return the name of a host whose straggler is holding up one of these jobs, if there is one."""
    for job in jobs:
        for host_name, findings in job.stragglers.items():
            if any(not finding.until_s for finding in findings):
                return host_name
    return None


def _activity(member: FleetHost) -> str:
    """Return what a host's GPUs are doing, such as "idle" or "steady, 2 unused"."""
    if not member.tracks:
        return "no GPU"
    busy = [track for track in member.tracks if track.phase.name != "idle" and track.gpu.status == "ok"]
    unused_count = sum(map(is_unused, member.tracks))
    if not busy:
        return "unused" if unused_count == len(member.tracks) else "idle"
    phase = joint_phase(busy)
    activity = "watching" if phase == "unknown" else phase
    return f"{activity}, {unused_count} unused" if unused_count else activity


def is_unused(track: GpuTrack) -> bool:
    """Return whether a GPU is idle, has no job, and has under 1 GiB of its memory in use."""
    has_job = bool(track.tenants)
    is_empty = not has_job and (track.last_reading.memory_used_bytes or 0) < units.GIB
    return track.phase.name == "idle" and is_empty


def all_tiles(tick: FleetTick) -> dict[str, Tile]:
    """Return what the heat map shows of each host, by the host's name. The result is cached in `tick`."""
    if "tiles" not in tick.drawn:
        tick.drawn["tiles"] = {name: _make_tile(tick, member) for name, member in tick.fleet.sessions.items()}
    return cast("dict[str, Tile]", tick.drawn["tiles"])


def _trouble_rank(tile: Tile) -> float:
    """Return a sort key that puts the host with the most severe problem first.

    Within a severity, a host that does not answer comes first. One that the watched job has left comes last of all.
    """
    rank = SEVERITIES.index(tile.severity) if tile.severity else len(SEVERITIES)
    if tile.member.host.work_has_left:
        return rank + 1
    return rank if tile.member.is_answering else rank - 0.5


def _waste_rank(tick: FleetTick, tile: Tile) -> float:
    """Return a sort key that puts the host that wastes the most first.

    The key is the host's wasted share times its whole cost. The share is rounded to steps, so that small changes do not
    reorder the hosts.
    """
    now = tile.now
    steps = round((now.wasted_pct or 0) / WASTE_STEP_PCT)
    cost_if_all_wasted = tick.waste.weight(GpuTime(wasted_usd=now.usd, unpriced_waste_s=now.gpu_s - now.priced_s))
    return -round(steps * cost_if_all_wasted, 3)


def shown_tiles(tick: FleetTick, view: FleetView) -> list[Tile]:
    """Return the tiles that match the filter, in the order in which the map shows them."""
    tiles, sort = all_tiles(tick), view.sorts["hosts"]
    matching = [tile for tile in tiles.values() if view.matches(tile.searchable_text)]  # in order of name
    if sort == "trouble":
        matching.sort(key=lambda tile: (_trouble_rank(tile), _waste_rank(tick, tile)))
    elif sort == "waste":
        matching.sort(key=lambda tile: _waste_rank(tick, tile))
    return [tiles[name] for name in view.stable_order("hosts", [tile.member.name for tile in matching])]
