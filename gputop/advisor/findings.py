"""Advice over time: when each item began and ended. This is what keeps it from flickering."""

from collections.abc import Container, Hashable, Iterable, Mapping
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

from gputop.advisor.advice import SEVERITIES, Advice, Severity, at_least
from gputop.advisor.observation import Observation
from gputop.rule_list import RULE_IDS, RULES
from gputop.samples import Device

if TYPE_CHECKING:
    from gputop.advisor.gpu_choice.ranking import Option, Ranking

HOLD_S = 9.5  # advice to act on changes or ends only once the rule has disagreed with it for this long
REOPEN_S = 600  # advice that comes back this soon is the same finding
PASSING_S = 20  # a suggestion that ended sooner was about a passing state
DYING_S = 1.5  # and one that a job outlived by less was about its last gasp
ENDED_KEPT = 500
AFTER_THE_END = "See its log, and mend the cause before you restart it from its last checkpoint."


class Onset(NamedTuple):
    """A finding as it read when it began, or when it got worse."""

    time_s: float
    severity: Severity
    title: str
    gpus: tuple[int, ...]
    ran_out_of_memory: bool


class Finding:
    def __init__(self, advice: Advice, seen: Observation, time_s: float) -> None:
        self.advice, self.host = advice, seen.around.host.name
        self.job = seen.job.id if seen.job else None
        self.server = seen.served.facts.url if seen.served else None
        self.devices = tuple(track.gpu.device for track in seen.tracks if not advice.gpus or track.index in advice.gpus)
        self.from_s = self.seen_s = time_s
        self.until_s: float | None = None
        self.held_s = 0.0  # less than its span, if it came and went
        self.doubted_s: float | None = None
        self.at_its_worst: Advice | None = None
        self.was_fatal = False  # its job ended as it foretold
        self.is_last_word = any(rank.counts.ended for rank in seen.probed_ranks)  # so no flicker is left to fear
        self.onsets = [self._onset()]

    def _onset(self) -> Onset:
        ran_out_of_memory = "out_of_memory_errors" in self.advice.suggest
        return Onset(self.seen_s, self.advice.severity, self.advice.title, tuple(self.gpus), ran_out_of_memory)

    def note_if_worse(self) -> None:
        now, last = self._onset(), self.onsets[-1]
        known_gpus = {gpu for onset in self.onsets for gpu in onset.gpus}
        has_spread = self.advice.rule == "gpu-fault" and not known_gpus.issuperset(now.gpus)
        has_run_out = now.ran_out_of_memory and not any(onset.ran_out_of_memory for onset in self.onsets)
        if has_spread or has_run_out or not at_least(last.severity, now.severity):
            self.onsets.append(now)

    def on(self, devices: Iterable[Device]) -> "Finding":
        """A copy, for showing several as one."""
        other = copy(self)
        other.devices = tuple(devices)
        return other

    def revise(self, advice: Advice) -> None:
        """Its severity does not fall while it holds, so that a check still fails on a fault that has eased."""
        worst = self.at_its_worst or self.advice
        if at_least(advice.severity, worst.severity):
            self.advice = self.at_its_worst = advice
        else:
            self.advice, self.at_its_worst = advice._replace(severity=worst.severity), worst

    @property
    def gpus(self) -> list[int]:
        return [device.index for device in self.devices]

    @property
    def subject(self) -> Hashable:
        """Downgrade and upgrade answer one question, so they are never open together."""
        whose = self.job or self.server or self.devices[0].index
        return self.host, whose, "gpu-choice" if RULES[self.advice.rule].chooses_gpu else self.advice.rule


class Findings:
    def __init__(self) -> None:
        self._open: dict[Hashable, Finding] = {}
        self._ended: list[Finding] = []
        self.dropped = 0  # of those that ended: the least severe, to keep memory bounded

    @property
    def current(self) -> list[Finding]:
        """The most severe first, then in the order of the rules."""
        return sorted(self._open.values(), key=_urgency)

    @property
    def all(self) -> list[Finding]:
        return sorted([*self._open.values(), *self._ended], key=_urgency)

    @property
    def undecided(self) -> bool:
        """Whether one is about to end, or a rule cannot tell yet."""
        return any(each.doubted_s is not None or each.advice.waiting for each in self._open.values())

    def update(
        self, time_s: float, results: list[tuple[Observation, Mapping[str, Advice]]], jobs: Container[str]
    ) -> None:
        """`jobs` are those that still run."""
        fresh = (Finding(advice, seen, time_s) for seen, found in results for advice in found.values())
        latest = {finding.subject: finding for finding in fresh}
        for subject in [subject for subject, finding in latest.items() if finding.advice.retracts_s]:
            self._retract(subject, time_s, latest.pop(subject).advice.retracts_s)
        for subject, held in list(self._open.items()):
            job_ended = held.job is not None and held.job not in jobs
            goes_on = subject in latest and latest[subject].advice.actionable == held.advice.actionable
            if time_s - held.seen_s > REOPEN_S and not goes_on:  # it ended somewhere in a hole in the readings
                self._end(self._open.pop(subject), held.seen_s, with_its_job=False)
            elif job_ended or not self._stands(held, latest.get(subject), time_s):
                self._end(self._open.pop(subject), time_s, with_its_job=job_ended)
        for subject, finding in latest.items():
            if subject not in self._open:
                self._open[subject] = self._reopened(finding)

    def _retract(self, subject: Hashable, time_s: float, within_s: float) -> None:
        """What held for long was no false alarm, and stays on record."""

        def is_false(finding: Finding) -> bool:
            recent = time_s - (finding.until_s or time_s) <= within_s
            return recent and finding.held_s <= within_s and finding.subject == subject

        self._open = {key: finding for key, finding in self._open.items() if not is_false(finding)}
        self._ended = [finding for finding in self._ended if not is_false(finding)]

    def _stands(self, held: Finding, new: Finding | None, time_s: float) -> bool:
        old = held.advice
        if held.doubted_s is None:
            held.held_s += time_s - held.seen_s
        held.seen_s = time_s
        alike = new is not None and (new.advice.actionable, new.advice.waiting) == (old.actionable, old.waiting)
        if new is not None and alike and (new.advice.rule == old.rule or not old.actionable):
            calm = new.advice.suggest == old.suggest or new.is_last_word
            if calm or not old.actionable or (held.doubted_s is not None and time_s - held.doubted_s >= HOLD_S):
                held.revise(new.advice)
                held.devices, held.doubted_s = new.devices, None
                held.note_if_worse()
                return True
        if held.doubted_s is None:
            held.doubted_s = time_s
        gives_way = (
            old.waiting
            or (new is not None and new.is_last_word)
            or (not old.actionable and (new is None or new.advice.actionable))
        )
        return not gives_way and time_s - held.doubted_s < HOLD_S

    def _end(self, finding: Finding, time_s: float, with_its_job: bool) -> None:
        """Of one rule's past remarks on one job, only the one that held longest is worth keeping."""
        finding.advice = advice = finding.at_its_worst or finding.advice
        finding.until_s, finding.doubted_s = finding.doubted_s or time_s, None
        least_s = PASSING_S if not with_its_job else 0 if advice.grade == "probe" else DYING_S
        passing = finding.held_s < least_s and not at_least(advice.severity, "warning")
        if advice.waiting or passing:
            return
        finding.was_fatal = False
        if with_its_job and advice.title_if_job_ends:
            finding.was_fatal = True
            finding.advice = advice._replace(
                title=advice.title_if_job_ends, action=AFTER_THE_END, title_names_gpus=False
            )
        if not finding.advice.actionable:
            remarks = [f for f in self._ended if not f.advice.actionable and f.subject == finding.subject]
            if any(remark.held_s > finding.held_s for remark in remarks):
                return
            self._ended = [f for f in self._ended if f not in remarks]
        self._ended.append(finding)
        if len(self._ended) > ENDED_KEPT:
            self.dropped += 1
            self._ended.remove(max(self._ended, key=lambda f: (SEVERITIES.index(f.advice.severity), -f.from_s)))

    def _reopened(self, finding: Finding) -> Finding:
        advice = finding.advice
        for past in () if advice.waiting else reversed(self._ended):
            alike = past.advice.rule == advice.rule and past.advice.actionable == advice.actionable
            if alike and finding.from_s - (past.until_s or 0) <= REOPEN_S and past.subject == finding.subject:
                self._ended.remove(past)
                finding.from_s, finding.held_s, finding.at_its_worst = past.from_s, past.held_s, past.advice
                finding.onsets = past.onsets
                finding.revise(finding.advice)
                finding.note_if_worse()
                break
        return finding


class Choice(NamedTuple):
    advice: Advice
    ranking: "Ranking"
    pick: "Option | None"


def choices(findings: Iterable[Finding]) -> list[tuple[Finding, Choice]]:
    """One for each job: the present one, or else the one that held longest, as for a log that ends idle."""
    kept: dict[Hashable, tuple[Finding, Choice]] = {}
    for finding in sorted(findings, key=lambda each: (each.until_s is None, each.held_s)):
        if (advice := finding.advice).ranking:
            kept[finding.subject] = finding, Choice(advice, advice.ranking, advice.pick)
    return sorted(kept.values(), key=lambda entry: (entry[0].gpus, entry[0].from_s))


def _urgency(finding: Finding) -> tuple[int, bool, int, list[int], float]:
    advice = finding.advice
    rank = SEVERITIES.index(advice.severity)
    return rank, finding.until_s is not None, RULE_IDS.index(advice.rule), finding.gpus[:1], finding.from_s
