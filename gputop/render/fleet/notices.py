"""What needs attention in a fleet: silent hosts, and findings, each told once however many hosts have it."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from gputop import units
from gputop.advisor.accounting.standings import FleetWaste
from gputop.advisor.accounting.waste import total
from gputop.advisor.advice import SEVERITIES, Severity
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.fleet import Fleet
from gputop.advisor.fleet.member import FleetHost
from gputop.advisor.fleet.spans import job_key
from gputop.render.advice import SYMBOLS, card, full_card, is_worth_showing, merged
from gputop.render.fleet.names import short_list
from gputop.render.lines import Line, cells, cut, labelled

HARDWARE = ("gpu-fault", "thermal-throttle", "power-throttle", "link-degraded")


def cause_of(reason: str | None) -> str | None:
    """Tools tell what they tried, and then after a colon why it failed. A remark in brackets is theirs too."""
    return reason and reason.partition(" (")[0].rpartition(": ")[2]


class Notice(NamedTuple):
    key: str
    members: Sequence[FleetHost]
    finding: Finding | None = None  # without one, the hosts are silent

    @property
    def severity(self) -> Severity:
        if self.finding:
            return self.finding.advice.severity
        return "info" if self.members[0].host.status == "connecting" else "warning"

    @property
    def hosts(self) -> str:
        return short_list([member.name for member in self.members])

    @property
    def place(self) -> str:
        finding, (first, *others) = self.finding, self.members
        if finding is None or f"{first.name} " in finding.advice.title:
            return ""
        is_part = not others and 0 < len(finding.gpus) < len(first.tracks) and "GPU " not in finding.advice.title
        return self.hosts + f" GPU {units.index_ranges(finding.gpus)}" * is_part

    @property
    def sentence(self) -> str:
        return self._told(self.members[0].host.reason)

    def within(self, width: int) -> str:
        """Where the whole of it would be cut, a reason keeps its cause."""
        whole = self.sentence
        return whole if cells(whole) <= width else self._told(cause_of(self.members[0].host.reason))

    def _told(self, reason: str | None) -> str:
        if self.finding:
            return f"{self.place}: " * bool(self.place) + self.finding.advice.title
        first, several = self.members[0], len(self.members) > 1
        if first.host.status == "connecting":
            return f"Connecting to {self.hosts}"
        silent = units.duration(min(member.silent_s for member in self.members))
        state = f"{'have' if several else 'has'} been {first.host.status} for {silent}"
        state = state if first.heard_s else "cannot be read"
        return f"{self.hosts} {state}" + f": {reason}" * bool(reason)

    def line(self, width: int) -> Line:
        return [(f"{SYMBOLS[self.severity]} ", self.severity), (cut(self.within(width - 2), width - 2), "")]

    def lines(self, width: int, brief: bool = False) -> list[Line]:
        place, first = cut(self.place, width // 3), self.members[0]
        if self.finding is None:
            return labelled([(f"{SYMBOLS[self.severity]} ", self.severity)], self.sentence, width, "bold")
        return card(self.finding, first, width, True, place) if brief else full_card(self.finding, first, width, place)


def silences(fleet: Fleet) -> list[Notice]:
    alike: dict[str, list[FleetHost]] = {}
    for member in fleet.silent:
        alike.setdefault(f"{member.host.status} {member.host.reason}", []).append(member)
    return [Notice(key, members) for key, members in alike.items()]


def _keyed(member: FleetHost, findings: Iterable[Finding]) -> Iterator[tuple[str, Finding]]:
    """What is said of a whole job is the same on each of its hosts."""
    for finding in merged(findings):
        job, rule = member.job(finding.job), finding.advice.rule
        is_whole = job and rule not in ("straggler", *HARDWARE) and set(finding.gpus) == set(job.gpus)
        subject = job_key(job) if job and is_whole else f"{member.name} {finding.job or finding.server} {finding.gpus}"
        yield f"{rule} {subject} {finding.until_s is None}", finding


def notices(fleet: Fleet, found: FleetWaste, ended_too: bool = False) -> list[Notice]:
    """The most severe first, and then what wastes most. What a silent host last showed may no longer hold."""
    by_key: dict[str, Notice] = {}
    for member in fleet.sessions.values():
        findings = member.findings.all if ended_too else member.findings.current if member.is_heard else ()
        for key, finding in _keyed(member, (f for f in findings if is_worth_showing(f) or is_conditional(f))):
            first = by_key.get(key, Notice(key, (), finding))
            by_key[key] = first._replace(members=[*first.members, *[member] * (member not in first.members)])

    def urgency(notice: Notice) -> tuple[int, bool, float, bool]:
        finding, member = notice.finding, notice.members[0]
        if finding is None:
            return SEVERITIES.index(notice.severity), False, -inf, False
        meters = [member.meters[index] for index in finding.gpus if index in member.meters]
        jobs = {key for meter in meters for key in meter.jobs if key in found.jobs}
        now = total([found.jobs[key].now for key in jobs] or [meter.now for meter in meters])
        weight, is_local = float(f"{found.weight(now):.1g}"), finding.advice.rule != "straggler"
        return SEVERITIES.index(notice.severity), finding.until_s is not None, -weight, is_local

    return sorted([*silences(fleet), *by_key.values()], key=urgency)


def is_conditional(finding: Finding) -> bool:
    """A straggler, if its GPUs or hosts share a job."""
    return finding.advice.rule == "straggler" and not finding.advice.actionable
