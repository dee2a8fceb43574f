"""What the heat map tells of each host, and their order."""

from typing import NamedTuple, cast

from gputop import units
from gputop.advisor.accounting.waste import GpuTime
from gputop.advisor.advice import SEVERITIES, Severity, at_least
from gputop.advisor.fleet.member import FleetHost
from gputop.advisor.observation import joint_phase
from gputop.advisor.session.track import GpuTrack
from gputop.render.advice import is_worth_showing
from gputop.render.fleet.figures import Moment, in_a_word
from gputop.render.fleet.notices import cause_of
from gputop.render.fleet.view import FleetView

SORT_STEP = 0.1  # of a host's time: a smaller change in its waste does not move it


class Tile(NamedTuple):
    """What is shown of a host."""

    member: FleetHost
    severity: Severity | None
    flagged: dict[int, Severity]  # its GPUs with a warning or worse
    users: str
    state: str
    briefly: str  # its findings, in a word each; or the cause of its silence
    now: GpuTime
    facts: str  # for the filter


def _tile(moment: Moment, member: FleetHost) -> Tile:
    findings = [finding for finding in member.findings.current if is_worth_showing(finding)] if member.is_heard else []
    flagged = {i: f.advice.severity for f in findings[::-1] if at_least(f.advice.severity, "warning") for i in f.gpus}
    keys = dict.fromkeys(key for meter in member.meters.values() for key in meter.jobs)
    accounts, host = [moment.fleet.accounts.jobs[key] for key in keys], member.host
    severity = findings[0].advice.severity if findings else None
    slow = [name for each in accounts for name, lags in each.lags.items() if any(not f.until_s for f in lags)]
    briefly = ", ".join(dict.fromkeys(in_a_word(finding) for finding in findings))
    stale = [track.index for track in member.tracks if track.gpu.status != "ok"]
    if host.has_left:
        state = host.reason or ""
    elif not member.is_heard:
        severity = "info" if host.status == "connecting" else "warning"
        silent = f"{host.status} {units.elapsed(member.silent_s)}"
        state, briefly = (silent + f": {why}" * bool(why) for why in (host.reason, cause_of(host.reason)))
    elif findings:
        state = findings[0].advice.title.replace(f" of {member.name} ", " ").removeprefix(f"{member.name} ")
    elif stale and not host.may_omit_gpus:
        severity, state = "warning", f"{units.gpus_are(stale)} not answering"
    else:
        state = f"waits for {slow[0]}" if slow else _doing(member) + f", {len(stale)} unseen" * bool(stale)
    users = ",".join(dict.fromkeys(account.user for account in accounts if account.user))
    jobs = (f"{each.name} {each.slurm_job or ''}" for each in accounts)
    facts = " ".join([member.name, users, state, briefly, *jobs, *{track.label for track in member.tracks}])
    return Tile(member, severity, flagged, users, state, briefly, moment.standings.hosts[member.name].now, facts)


def _doing(member: FleetHost) -> str:
    busy = [track for track in member.tracks if track.phase.name != "idle" and track.gpu.status == "ok"]
    unused = sum(map(is_unused, member.tracks))
    if not busy:
        return "no GPU" if not member.tracks else "unused" if unused == len(member.tracks) else "idle"
    return joint_phase(busy).replace("unknown", "watching") + f", {unused} unused" * bool(unused)


def is_unused(track: GpuTrack) -> bool:
    return track.phase.name == "idle" and not track.tenants and (track.last_reading.memory_used_bytes or 0) < units.GIB


def all_tiles(moment: Moment) -> dict[str, Tile]:
    if "tiles" not in moment.drawn:
        moment.drawn["tiles"] = {name: _tile(moment, member) for name, member in moment.fleet.sessions.items()}
    return cast("dict[str, Tile]", moment.drawn["tiles"])


def tiles_of(moment: Moment, view: FleetView) -> list[Tile]:
    """Filtered and sorted."""
    tiles, sort = all_tiles(moment), view.sorts["hosts"]

    def rank(name: str) -> tuple[float, float]:
        tile, now = tiles[name], tiles[name].now
        steps = round((now.wasted_pct or 0) / 100 / SORT_STEP)
        paid = moment.standings.weight(GpuTime(wasted_usd=now.usd, unpriced_waste_s=now.gpu_s - now.priced_s))
        trouble: float = SEVERITIES.index(tile.severity) if tile.severity else len(SEVERITIES)
        trouble += 1 if tile.member.host.has_left else -0.5 * (not tile.member.is_heard)
        return trouble * (sort == "trouble"), -round(steps * paid, 3) * (sort != "name")

    names = sorted((name for name, tile in tiles.items() if view.matches(tile.facts)), key=rank)
    return [tiles[name] for name in view.ordered("hosts", names)]
