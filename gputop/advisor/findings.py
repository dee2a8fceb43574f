"""Follows advice over time: when each finding began and ended. This keeps advice from flickering on the screen."""

from collections.abc import Container, Hashable, Iterable, Mapping
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

from gputop.advisor.advice import SEVERITIES, Advice, Severity, at_least
from gputop.advisor.observation import Observation
from gputop.rule_list import RULE_IDS, RULES
from gputop.samples import Device

if TYPE_CHECKING:
    from gputop.advisor.gpu_choice.ranking import Option, Ranking

HOLD_S = 9.5  # advice to act on changes or ends only once its rule has disagreed with it for this long
REOPEN_S = 600  # advice that comes back this soon is the same finding
PASSING_S = 20  # a suggestion that ended sooner was about a passing state, and is forgotten
SHUTDOWN_S = 1.5  # a suggestion that began this shortly before its job ended was about the job's shutdown
RESUMED_S = 5  # a stopped job has resumed once it has worked for this long. Its exit can look like a moment of work
ENDED_KEPT, ONSETS_KEPT = 500, 50
_FIRST_FREE_CHANGE = [rule.is_free_change for rule in RULES.values()].index(True)
AFTER_FATAL_END = "Read its log, and fix the cause before you restart it from its last checkpoint."


class Onset(NamedTuple):
    """A finding as it read when it began, or when it got worse."""

    time_s: float
    severity: Severity
    title: str
    gpus: tuple[int, ...]
    ran_out_of_memory: bool
    title_names_gpus: bool
    title_names_host: bool


class Finding:
    """One rule's advice about one job or GPU, with the time for which it has held."""

    def __init__(self, advice: Advice, observation: Observation, time_s: float) -> None:
        """Open a finding at `time_s`, for a rule's advice about the observed job, GPU or inference server."""
        self.advice, self.host = advice, observation.surroundings.host.name
        self.job = observation.job.id if observation.job else None
        self.server = observation.server_log.facts.url if observation.server_log else None
        self.devices = tuple(
            track.gpu.device for track in observation.tracks if not advice.gpus or track.index in advice.gpus
        )
        self.from_s = time_s
        self.seen_s = time_s  # when its rule last ran
        self.until_s: float | None = None  # None while it is open
        self.held_s = 0.0  # how long it was in force, which is less than its span if it came and went
        self.contradicted_since_s: float | None = None  # since when its rule has said something else
        self.worst_advice: Advice | None = None
        self.was_fatal = False  # its job ended as it predicted
        # Whether it rests on the last report that gputop's probe inside the job sent, as its process exited.
        self.is_from_last_report = any(rank.counts.ended for rank in observation.probed_ranks)
        self.onsets = [self._onset()]
        # For advice about a stopped job: each GPU's activity, and how long it had worked by then.
        stopped = [track for track in observation.tracks if advice.if_resumed and track.index in self.gpus]
        self.worked_s = {track.activity: track.activity.worked_s for track in stopped}

    @property
    def has_resumed(self) -> bool:
        """Whether the advice is about stopped GPUs, and the same job has since worked on one of them."""
        return any(activity.worked_s >= before_s + RESUMED_S for activity, before_s in self.worked_s.items())

    @property
    def gpus(self) -> list[int]:
        return [device.index for device in self.devices]

    @property
    def key(self) -> Hashable:
        """The host, the job (or else the server or GPU) and the rule. Only one finding per key is open at a time.

        The rules that recommend another GPU share one key, so that a job never gets two such recommendations.
        """
        owner = self.job or self.server or self.devices[0].index
        topic = "gpu-choice" if RULES[self.advice.rule].chooses_gpu else self.advice.rule
        return self.host, owner, topic

    def on(self, devices: Iterable[Device]) -> "Finding":
        """Return a copy that is about these GPUs, for showing several findings as one."""
        other = copy(self)
        other.devices = tuple(devices)
        return other

    def revise(self, advice: Advice) -> None:
        """Take newer advice, but keep the highest severity so far: a check must fail on a fault that has eased."""
        worst = self.worst_advice or self.advice
        if advice.sums_since_s is not None and not at_least(advice.severity, worst.severity):
            advice = advice._replace(severity=worst.severity)  # the newest sum is the one to keep
        if at_least(advice.severity, worst.severity):
            self.advice = self.worst_advice = advice
        else:
            self.advice, self.worst_advice = advice._replace(severity=worst.severity), worst

    def add_onset_if_worse(self) -> None:
        """Record a new onset, an entry for the timeline and the alerts, if the problem has become worse.

        It has if the severity rose, a fault spread to another GPU, or the job first ran out of memory.
        """
        now, last = self._onset(), self.onsets[-1]
        known_gpus = {gpu for onset in self.onsets for gpu in onset.gpus}
        has_spread = self.advice.rule == "gpu-fault" and not known_gpus.issuperset(now.gpus)
        has_run_out = now.ran_out_of_memory and not any(onset.ran_out_of_memory for onset in self.onsets)
        if has_spread or has_run_out or not at_least(last.severity, now.severity):
            self.onsets.append(now)

    def _onset(self) -> Onset:
        """Return the finding's present severity, title and GPUs, as an entry for the timeline."""
        advice = self.advice
        return Onset(
            self.seen_s,
            advice.severity,
            advice.title,
            tuple(self.gpus),
            ran_out_of_memory="out_of_memory_errors" in advice.suggest,
            title_names_gpus=advice.title_names_gpus,
            title_names_host=advice.title_without_host is not None,
        )

    def update(self, new: "Finding | None", time_s: float) -> bool:
        """Take in the `new` finding of the rule's latest run, or None if it gave none. Return whether to stay open.

        So that advice does not flicker, a finding usually ends only once its rule has contradicted it for `HOLD_S`.
        """
        if self.contradicted_since_s is None:
            self.held_s += time_s - self.seen_s
        self.seen_s = time_s
        if new is not None and self._is_revised_by(new, time_s):
            self.revise(new.advice)
            self.devices, self.worked_s, self.contradicted_since_s = new.devices, new.worked_s, None
            self.add_onset_if_worse()
            return True
        if self.contradicted_since_s is None:
            self.contradicted_since_s = time_s
        return not self._ends_at_once(new) and time_s - self.contradicted_since_s < HOLD_S

    def _is_revised_by(self, new: "Finding", time_s: float) -> bool:
        """Return whether `new` is a newer version of this finding, and should be shown now."""
        old_advice, new_advice = self.advice, new.advice
        if (new_advice.actionable, new_advice.waiting) != (old_advice.actionable, old_advice.waiting):
            return False
        if not old_advice.actionable:  # a remark may change freely
            return True
        if (new_advice.rule, new_advice.sums_since_s) != (old_advice.rule, old_advice.sums_since_s):
            return False
        if new_advice.suggest == old_advice.suggest or new.is_from_last_report:
            return True
        # The suggested settings differ, so wait to see that the difference lasts.
        return self.contradicted_since_s is not None and time_s - self.contradicted_since_s >= HOLD_S

    def _ends_at_once(self, new: "Finding | None") -> bool:
        """Return whether this finding ends without the usual delay, now that its rule says `new` instead.

        It does if it was only waiting for more readings, if its stopped job has resumed, or if `new` rests on the job's
        last report. A mere remark also ends at once, unless `new` is another remark.
        """
        if self.advice.waiting or self.has_resumed or (new is not None and new.is_from_last_report):
            return True
        return not self.advice.actionable and (new is None or new.advice.actionable)


class Findings:
    """The open findings of a session, and those that have ended."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Finding] = {}
        self._ended: list[Finding] = []
        self.dropped = 0  # how many ended findings were forgotten to bound the memory, the least severe first

    @property
    def current(self) -> list[Finding]:
        """The open findings: the most severe first, then in the order of the rules."""
        return sorted(self._open.values(), key=_urgency)

    @property
    def all(self) -> list[Finding]:
        """The open and the ended findings, the most severe first."""
        return sorted([*self._open.values(), *self._ended], key=_urgency)

    def of_rule(self, rule_id: str) -> list[Finding]:
        """Return the open findings of one rule."""
        return [finding for finding in self._open.values() if finding.advice.rule == rule_id]

    @property
    def undecided(self) -> bool:
        """Whether an open finding's rule now contradicts it, so that it may end, or is waiting for more readings."""
        return any(
            finding.contradicted_since_s is not None or finding.advice.waiting for finding in self._open.values()
        )

    def update(
        self, time_s: float, results: list[tuple[Observation, Mapping[str, Advice]]], running_job_ids: Container[str]
    ) -> None:
        """Open, revise and end findings after a run of the rules. `results` has each observation's advice by rule."""
        latest: dict[Hashable, Finding] = {}
        for observation, advice_by_rule in results:
            for advice in advice_by_rule.values():
                finding = Finding(advice, observation, time_s)
                latest[finding.key] = finding
        # Advice with `retracts_s` is not shown. It only withdraws its rule's false alarms of up to that length.
        for key in [key for key, finding in latest.items() if finding.advice.retracts_s]:
            self._retract(key, time_s, latest.pop(key).advice.retracts_s)
        for key in list(self._open):
            self._update_or_end(key, latest.get(key), time_s, running_job_ids)
        for key, finding in latest.items():
            if key not in self._open:
                self._resume_if_recent(finding)
                self._open[key] = finding

    def _update_or_end(
        self, key: Hashable, new: Finding | None, time_s: float, running_job_ids: Container[str]
    ) -> None:
        """Update the open finding with this key from the rule's `new` one, or end it if it no longer holds."""
        finding = self._open[key]
        outlives_job = "ended job" in RULES[finding.advice.rule].needs
        job_ended = finding.job is not None and finding.job not in running_job_ids and not outlives_job
        continues = new is not None and _is_same_kind(new.advice, finding.advice)
        if time_s - finding.seen_s > REOPEN_S and not continues:  # it ended somewhere in a long gap in the readings
            self._end(self._open.pop(key), finding.seen_s, with_its_job=False)
        elif job_ended or not finding.update(new, time_s):
            self._end(self._open.pop(key), time_s, with_its_job=job_ended)

    def _retract(self, key: Hashable, time_s: float, within_s: float) -> None:
        """Forget this key's false alarms: findings that held for at most `within_s`, and are open or that recent."""

        def is_false_alarm(finding: Finding) -> bool:
            is_recent = time_s - (finding.until_s or time_s) <= within_s
            return is_recent and finding.held_s <= within_s and finding.key == key

        self._open = {open_key: finding for open_key, finding in self._open.items() if not is_false_alarm(finding)}
        self._ended = [finding for finding in self._ended if not is_false_alarm(finding)]

    def _end(self, finding: Finding, time_s: float, with_its_job: bool) -> None:
        """Close a finding, and keep it in its most severe form unless it was undecided or too brief to matter.

        `with_its_job` says that it ends because its job did. If the advice predicted that, as by running out of memory,
        the finding is marked as fatal and reworded. Advice about a stop is reworded if the job has resumed.
        """
        finding.advice = advice = finding.worst_advice or finding.advice
        finding.until_s, finding.contradicted_since_s = finding.contradicted_since_s or time_s, None
        if advice.waiting or _was_transient(finding, with_its_job):
            return
        finding.was_fatal = False
        if with_its_job and advice.title_if_job_ends:
            finding.was_fatal = True
            finding.advice = advice._replace(
                title=advice.title_if_job_ends, action=AFTER_FATAL_END, title_names_gpus=False
            )
        is_stop_over = finding.has_resumed if finding.devices else not with_its_job
        if advice.if_resumed and is_stop_over:
            finding.advice = advice._replace(**advice.if_resumed._asdict(), paste=None)
        finding.worked_s = {}
        self._keep_ended(finding)

    def _keep_ended(self, finding: Finding) -> None:
        """Store an ended finding. If there are then too many, forget the oldest of the least severe.

        Of one rule's remarks (advice that needs no action) on one job, only the one that held longest is kept.
        """
        if not finding.advice.actionable:
            remarks = [past for past in self._ended if not past.advice.actionable and past.key == finding.key]
            if any(remark.held_s > finding.held_s for remark in remarks):
                return
            self._ended = [past for past in self._ended if past not in remarks]
        self._ended.append(finding)
        if len(self._ended) > ENDED_KEPT:
            self.dropped += 1
            oldest_mildest = max(self._ended, key=lambda past: (SEVERITIES.index(past.advice.severity), -past.from_s))
            self._ended.remove(oldest_mildest)

    def _resume_if_recent(self, finding: Finding) -> None:
        """If the same advice ended a short time ago, or is included in this one's sum, make this one continue it."""
        advice = finding.advice
        if advice.waiting:
            return
        for past in reversed(self._ended):
            is_recent = finding.from_s - (past.until_s or 0) <= REOPEN_S
            is_alike = past.advice.rule == advice.rule and _is_same_kind(past.advice, advice)
            if is_alike and (is_recent or advice.sums_since_s is not None) and past.key == finding.key:
                self._ended.remove(past)
                finding.from_s, finding.held_s = past.from_s, past.held_s
                finding.worst_advice = past.advice
                finding.onsets = past.onsets if is_recent else [*past.onsets, *finding.onsets][-ONSETS_KEPT:]
                finding.revise(advice)
                finding.add_onset_if_worse()
                return


def _is_same_kind(one: Advice, other: Advice) -> bool:
    """Return whether both are remarks or both are advice to act on, and they do not add up different periods."""
    return (one.actionable, one.sums_since_s) == (other.actionable, other.sums_since_s)


def _was_transient(finding: Finding, ended_with_its_job: bool) -> bool:
    """Return whether an ended finding was too mild and too brief to keep."""
    if at_least(finding.advice.severity, "warning") or finding.advice.sums_since_s is not None:
        return False
    if not ended_with_its_job:
        return finding.held_s < PASSING_S
    # Advice that began just before the job ended was about its shutdown. That is not so if it rests on the probe
    # inside the job, which measures only the steps.
    return finding.advice.grade != "probe" and finding.held_s < SHUTDOWN_S


def _urgency(finding: Finding) -> tuple[int, bool, int, float, int, list[int], float]:
    """Return a key that sorts by severity, then open before ended, then by rule, first GPU and start.

    Advice to change one of the job's settings shares one place among the rules, where the largest gain comes first.
    """
    advice, has_ended = finding.advice, finding.until_s is not None
    position = place = RULE_IDS.index(advice.rule)
    gain = 0.0
    if RULES[advice.rule].is_free_change and advice.actionable:
        place = _FIRST_FREE_CHANGE
        gain = advice.effect["speedup"].value if "speedup" in advice.effect else 1
    return SEVERITIES.index(advice.severity), has_ended, place, -gain, position, finding.gpus[:1], finding.from_s


class Choice(NamedTuple):
    """Advice on the choice of GPU, with the options that were compared and the one that is recommended."""

    advice: Advice
    ranking: "Ranking"
    pick: "Option | None"


def choices(findings: Iterable[Finding]) -> list[tuple[Finding, Choice]]:
    """Return each job's finding on which GPU to use, with the options that it compared.

    The open finding is preferred. Without one, as in a log that ends idle, it is the one that held longest.
    """
    by_key: dict[Hashable, tuple[Finding, Choice]] = {}
    for finding in sorted(findings, key=lambda finding: (finding.until_s is None, finding.held_s)):
        advice = finding.advice
        if advice.ranking:
            by_key[finding.key] = finding, Choice(advice, advice.ranking, advice.pick)
    return sorted(by_key.values(), key=lambda pair: (pair[0].gpus, pair[0].from_s))
