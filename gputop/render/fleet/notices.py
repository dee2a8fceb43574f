"""What needs attention in a fleet: hosts that do not answer, and findings, each listed once for all its hosts."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from gputop import units
from gputop.advisor.accounting.ledger import total
from gputop.advisor.accounting.standings import FleetWaste
from gputop.advisor.advice import SEVERITIES, Severity
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.fleet import Fleet
from gputop.advisor.fleet.host import FleetHost
from gputop.advisor.fleet.job_parts import job_key
from gputop.render.advice import SYMBOLS, card, full_card, is_worth_showing, merge_alike
from gputop.render.fleet.names import short_list
from gputop.render.lines import Line, cell_count, truncate, wrap_beside_label
from gputop.rule_list import RULES


def cause_of(reason: str | None) -> str | None:
    """Shorten an error from a tool such as ssh to its cause: what follows the last colon, up to any brackets."""
    if reason is None:
        return None
    without_remark, _, _ = reason.partition(" (")
    return without_remark.rpartition(": ")[2]


def is_about_one_place(finding: Finding) -> bool:
    """Return whether a finding blames particular GPUs or a host, as a fault or a straggler does, and not their job."""
    return RULES[finding.advice.rule].is_hardware or finding.advice.rule == "straggler"


class Notice(NamedTuple):
    """One item in the list of problems across many hosts: a rule's advice, or some hosts that do not answer."""

    key: str  # identifies it from one tick to the next
    members: Sequence[FleetHost]  # the hosts that it is about
    finding: Finding | None = None  # None for hosts that do not answer

    @property
    def severity(self) -> Severity:
        """The advice's severity. A host that does not answer is a warning, unless it is still connecting."""
        if self.finding:
            return self.finding.advice.severity
        return "info" if self.members[0].host.status == "connecting" else "warning"

    @property
    def hosts(self) -> str:
        """The names of the hosts, as a short list."""
        return short_list([member.name for member in self.members])

    @property
    def place(self) -> str:
        """Where the finding is, such as "node3 GPU 2", leaving out whatever its title already names."""
        finding = self.finding
        if finding is None or finding.advice.title_without_host is not None:  # the title names the host
            return ""
        is_part_of_one_host = len(self.members) == 1 and 0 < len(finding.gpus) < len(self.members[0].tracks)
        if is_part_of_one_host and not finding.advice.title_names_gpus:
            return f"{self.hosts} GPU {units.index_ranges(finding.gpus)}"
        return self.hosts

    @property
    def sentence(self) -> str:
        """The whole notice in one sentence."""
        if self.finding is None:
            return self._silence_sentence(self.members[0].host.reason)
        place, title = self.place, self.finding.advice.title
        return f"{place}: {title}" if place else title

    def within(self, width: int) -> str:
        """Return the notice as a sentence. If that exceeds `width`, a connection error is shortened to its cause."""
        sentence = self.sentence
        if self.finding or cell_count(sentence) <= width:
            return sentence
        return self._silence_sentence(cause_of(self.members[0].host.reason))

    def _silence_sentence(self, reason: str | None) -> str:
        """Say that the hosts are still connecting, were never read, or have been silent for some time, and why."""
        first = self.members[0]
        if first.host.status == "connecting":
            return f"Connecting to {self.hosts}"
        if first.answered_at_s:
            verb = "have" if len(self.members) > 1 else "has"
            silent = units.duration(min(member.silent_s for member in self.members))
            sentence = f"{self.hosts} {verb} been {first.host.status} for {silent}"
        else:
            sentence = f"{self.hosts} cannot be read"
        return f"{sentence}: {reason}" if reason else sentence

    def line(self, width: int) -> Line:
        """Return the notice on one line, after the symbol of its severity."""
        return [(f"{SYMBOLS[self.severity]} ", self.severity), (truncate(self.within(width - 2), width - 2), "")]

    def lines(self, width: int, brief: bool = False) -> list[Line]:
        """Return the advice with its evidence and action or, for hosts that do not answer, one wrapped sentence."""
        if self.finding is None:
            return wrap_beside_label([(f"{SYMBOLS[self.severity]} ", self.severity)], self.sentence, width, "bold")
        place, session = truncate(self.place, width // 3), self.members[0]
        if brief:
            return card(self.finding, session, width, brief=True, place=place)
        return full_card(self.finding, session, width, place)


def silent_host_notices(fleet: Fleet) -> list[Notice]:
    """Return a notice for each group of hosts that do not answer and have the same status and reason."""
    groups: dict[str, list[FleetHost]] = {}
    for member in fleet.silent:
        groups.setdefault(f"{member.host.status} {member.host.reason}", []).append(member)
    return [Notice(key, members) for key, members in groups.items()]


def _notice_key(member: FleetHost, finding: Finding) -> str:
    """Return the key by which findings are grouped into one item of the list of problems across hosts.

    A finding about a whole multi-host job gets the same key on each of its hosts, so that it is listed once.
    """
    job = member.job(finding.job)
    if job and set(finding.gpus) == set(job.gpus) and not is_about_one_place(finding):
        subject = job_key(job)
    else:
        subject = f"{member.name} {finding.job or finding.server} {finding.gpus}"
    is_current = finding.until_s is None
    return f"{finding.advice.rule} {subject} {is_current}"


def _deserves_notice(finding: Finding) -> bool:
    """Return whether to list this finding as a problem. A straggler is listed even while it is only suspected."""
    return is_worth_showing(finding) or finding.advice.rule == "straggler"


def _findings_to_list(member: FleetHost, ended_too: bool) -> list[Finding]:
    """Return a host's findings to list as problems: all of them with `ended_too`, and else only the current ones.

    A host that does not answer has no current ones, since they may no longer be true.
    """
    findings: Iterable[Finding] = ()
    if ended_too:
        findings = member.findings.all
    elif member.is_answering:
        findings = member.findings.current
    return merge_alike(filter(_deserves_notice, findings))


def _waste_now(finding: Finding, member: FleetHost, waste: FleetWaste) -> float:
    """Return the present rate of waste of the jobs on a finding's GPUs, or of those GPUs if no job is known.

    It is one number to rank by: dollars an hour, or GPU-hours an hour if there are no prices.
    """
    gpu_waste_meters = [member.meters[index] for index in finding.gpus if index in member.meters]
    job_keys = {key for meter in gpu_waste_meters for key in meter.jobs if key in waste.jobs}
    gpu_times = [waste.jobs[key].now for key in job_keys] or [meter.now for meter in gpu_waste_meters]
    return waste.weight(total(gpu_times))


def notices(fleet: Fleet, waste: FleetWaste, ended_too: bool = False) -> list[Notice]:
    """Return the problems across all hosts, the most severe first: hosts that do not answer, and the rules' findings.

    Within a severity, hosts that do not answer come first, then current findings, and then ended ones. Findings are
    then ordered by how much is being wasted.
    """
    by_key: dict[str, Notice] = {}
    for member in fleet.sessions.values():
        for finding in _findings_to_list(member, ended_too):
            key = _notice_key(member, finding)
            notice = by_key.get(key, Notice(key, (), finding))
            if member not in notice.members:
                by_key[key] = notice._replace(members=[*notice.members, member])

    def order(notice: Notice) -> tuple[int, bool, float, bool]:
        severity, finding = SEVERITIES.index(notice.severity), notice.finding
        if finding is None:
            return severity, False, -inf, False
        has_ended = finding.until_s is not None
        wasted = float(f"{_waste_now(finding, notice.members[0], waste):.1g}")  # rounded, so that near ties stay put
        return severity, has_ended, -wasted, finding.advice.rule != "straggler"  # in a tie, a straggler comes first

    return sorted([*silent_host_notices(fleet), *by_key.values()], key=order)
