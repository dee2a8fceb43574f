"""Versions of the straggler, hang and idle-holder rules for a job that runs on several hosts.

Each host compares its own GPUs with a few of the others', so the work grows with the fleet and not with its square.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from statistics import median

from gputop.advisor.advice import Advice
from gputop.advisor.fleet.job_parts import JobPart
from gputop.advisor.observation import Observation
from gputop.advisor.rules import RuleFunction
from gputop.advisor.rules.hang import LIMIT_S, hang
from gputop.advisor.rules.idle_holder import idle_holder
from gputop.advisor.rules.straggler import (
    FALLEN_POWER_SHARE,
    RULE,
    Lag,
    Thirds,
    Window,
    find_late_rank,
    find_overloaded_rank,
    find_slow_clock,
    straggler,
    windows,
)
from gputop.advisor.session.history import mean
from gputop.advisor.session.track import GpuTrack
from gputop.units import count, index_ranges, watts

PEERS = 7  # GPUs of other hosts: enough for a median that a second straggler does not move
SILENT_HOSTS_NAMED = 2
ON_ANOTHER_HOST = (-1,)  # advice on no GPU of this host is not reported here, but holds back what it explains


class CrossHostWindow(Window):
    """A window that compares suspects only with their peers on other hosts, as all of a host's GPUs may be slow."""

    def __init__(self, window: Window, suspects: Sequence[GpuTrack], peers: Sequence[GpuTrack]) -> None:
        """Cover the same period as `window`. `suspects` are the possible stragglers, and `peers` are other hosts'."""
        super().__init__([*suspects, *peers], window.start_s, window.cache)
        self._suspects, self.peers = suspects, peers

    def outlier(self, metric: str, highest: bool = False) -> tuple[GpuTrack, Thirds, Thirds] | None:
        """Return the suspect GPU that is lowest (or `highest`) in a metric, its means, and the medians of the peers'.

        Both have a value for each third of the window. Return None if any GPU lacks readings.
        """
        if not all(self.means_by_third(track, metric) for track in self.ranks):
            return None
        choose = max if highest else min
        outlier = choose(self._suspects, key=lambda track: sum(self.means_by_third(track, metric)))
        peer_figures = [self.means_by_third(track, metric) for track in self.peers]
        return outlier, self.means_by_third(outlier, metric), [median(third) for third in zip(*peer_figures)]

    def median_of_others(self, excluded: GpuTrack, metric: str) -> float | None:
        """Return the metric's median over the other hosts' GPUs, or None. `excluded` is never one of those."""
        means = [value for track in self.peers if (value := mean(self.means_by_third(track, metric)))]
        return median(means) if means else None


def has_stopped(observation: Observation) -> bool:
    """Return whether the job has shown no sign of life on this host for as long as a hang takes.

    If the hang rule has a verdict, that decides. Otherwise the GPUs must have been idle or spinning for that long, and
    the job must have neither written to disk nor compiled.
    """
    if advice := hang(observation, {}):
        return not advice.waiting
    last_signs_s = [track.activity.quiet_since_s or observation.time_s for track in observation.tracks]
    if job := observation.job:
        last_signs_s += filter(None, (job.wrote_at_s, job.compiled_at_s))
    return observation.time_s - max(last_signs_s) >= LIMIT_S


class CrossHostRules:
    """The rules that look at a job's other hosts, for one run of the rules on this host's part of it."""

    def __init__(self, observation: Observation, part: JobPart, others: Sequence[JobPart], is_one_job: bool) -> None:
        """`part` is what this host runs of the job, and `others` what the other hosts run of it.

        Unless `is_one_job`, they only look alike, and may be separate jobs.
        """
        self._observation, self._part, self._others, self._is_one_job = observation, part, others, is_one_job
        self._answering = [other for other in others if other.session.host.status == "ok"]
        self._silent_hosts = [other.host for other in others if other.session.host.status != "ok"]

    @property
    def replacements(self) -> Mapping[RuleFunction, RuleFunction]:
        """The function to run in place of each rule that sees only one host."""
        if not self._is_one_job:
            return {straggler: self._straggler}
        return {straggler: self._straggler, hang: self._hang, idle_holder: self._idle_holder}

    def _hang(self, observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
        """Report a hang only if the job has also stopped on every other host that answers."""
        advice = hang(observation, earlier)
        if advice is None or not advice.actionable:
            return advice
        if running := next((other for other in self._answering if not other.has_stopped), None):
            return Advice(advice.rule, "info", f"It waits for {running.host}, where the job is still active")
        silent_hosts = self._silent_hosts[:SILENT_HOSTS_NAMED]
        evidence = [f"{name}, which has a part of the job, does not answer" for name in silent_hosts]
        return advice._replace(evidence=(*advice.evidence, *evidence))

    def _idle_holder(self, observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
        """Report idle GPUs only if no other host's ranks are waiting, since then the job is not idle but stuck."""
        return None if any(other.is_waiting for other in self._answering) else idle_holder(observation, earlier)

    def _straggler(self, observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
        """Return advice on a straggler on this host, and publish it to the job's other hosts.

        If the straggler is elsewhere, return that advice marked as about no GPU here. It is then not shown, but still
        keeps later rules from misreading the waiting that it causes.
        """
        advice = _better_advice(straggler(observation, earlier), self._cross_host_straggler)
        if not self._is_one_job:
            return _narrowed_to(observation, advice)
        if advice and advice.actionable:
            self._part.straggler_advice = advice
            return _narrowed_to(observation, advice)
        for part in (self._part, *self._answering):
            if part.straggler_advice:
                return part.straggler_advice._replace(gpus=ON_ANOTHER_HOST)
        return advice

    @cached_property
    def _cross_host_straggler(self) -> Advice | None:
        """The advice if GPUs of this host are slower than the job's GPUs of the same model on other hosts."""
        own = _working(self._part.tracks)
        models = {track.gpu.device.name for track in own}
        if len(models) != 1:
            return None
        peers = [track for track in self._peer_candidates() if track.gpu.device.name in models][:PEERS]
        return self._compare_with_peers(own, peers) if peers else None

    def _compare_with_peers(self, own: Sequence[GpuTrack], peers: Sequence[GpuTrack]) -> Advice | None:
        """Return advice if GPUs of this host (`own`) lag behind the job's GPUs on other hosts (`peers`).

        Each test for a straggler runs on each recent window, and the first that finds one on either side decides.
        """
        for window in windows([*own, *peers], self._observation.time_s):
            own_against_peers = CrossHostWindow(window, own, peers)
            for find_straggler in (find_slow_clock, partial(find_late_rank, self._observation), find_overloaded_rank):
                if result := find_straggler(own_against_peers):
                    slowest, lag = result
                    slow = [track for track in own if find_straggler(CrossHostWindow(window, [track], peers))]
                    return self._advice(own_against_peers, slow, slowest, lag)
                if find_straggler(CrossHostWindow(window, peers, own)):
                    return None  # a peer is the straggler, and a later test would misread the waiting here
        return None

    def _peer_candidates(self) -> Iterator[GpuTrack]:
        """Yield the job's working GPUs on other hosts to compare with, one from each host in turn.

        The hosts are taken from all over the list, because neighbours may share a rack that is slow as a whole.
        """
        stride = max(len(self._answering) // PEERS, 1)
        tracks_by_host = [_working(other.tracks)[::-1] for other in self._answering[::stride]]
        return (tracks[turn] for turn in range(PEERS) for tracks in tracks_by_host if turn < len(tracks))

    def _advice(self, window: CrossHostWindow, slow: Sequence[GpuTrack], slowest: GpuTrack, lag: Lag) -> Advice | None:
        """Return the advice that this host's `slow` GPUs hold the job back. `lag` describes the `slowest` of them.

        If the hosts only seem to share a job, return a conditional remark, or None if the lag is not conclusive.
        """
        host, gpus = self._part.host, tuple(track.index for track in slow)
        is_whole_host = len(slow) == len(self._part.tracks) > 1
        gpu_label = f"GPU {index_ranges(list(gpus))}"
        culprit = host if is_whole_host else f"{gpu_label} of {host}"
        advice = Advice(RULE, "info", "", (lag.evidence,), gpus=gpus, title_names_gpus=not is_whole_host)
        if not self._is_one_job:
            condition = f"If it shares a job with {self._answering[0].host}"
            advice = advice._replace(
                title=f"{condition}, {culprit} holds it back: {lag.title}",
                title_without_host=f"{condition}, {'it' if is_whole_host else gpu_label} holds it back: {lag.title}",
            )
            return advice if lag.is_conclusive else None
        waiting_gpus = sum(len(part.tracks) for part in (self._part, *self._others)) - len(slow)
        effect = f"holds {count(waiting_gpus, 'other GPU')} back: {lag.title}"
        period = self._observation.length(self._observation.time_s - window.start_s)
        power_evidence = _peer_power_evidence(window, slowest)
        return advice._replace(
            severity="warning" if lag.is_conclusive or power_evidence else "suggestion",
            title=f"{culprit} {effect}",
            title_without_host=effect if is_whole_host else f"{gpu_label} {effect}",
            evidence=(f"{lag.evidence}, over {period}", *power_evidence),
            action=lag.host_action if is_whole_host else lag.action,
            paste=lag.paste,
            confidence="high" if lag.is_conclusive else "medium",
            grade="nvml" if slowest.last_reading.sm_active_pct is None else "counters",
            effect={"speedup": lag.speedup},
        )


def _peer_power_evidence(window: CrossHostWindow, slowest: GpuTrack) -> list[str]:
    """Return a line of evidence if the other hosts' GPUs draw less power than they did, or else no line."""
    before_w = median(track.activity.working_power_w for track in window.peers)
    now_w = window.median_of_others(slowest, "power_w")
    if now_w is None or now_w > FALLEN_POWER_SHARE * before_w:
        return []
    return [f"the other hosts' GPUs fell from {watts(before_w)} to {watts(now_w)}: they wait for it"]


def _better_advice(within_host: Advice | None, across_hosts: Advice | None) -> Advice | None:
    """Choose between the straggler advice from within this host and that from comparing hosts.

    Step times measured inside the job win, then advice to act on from across hosts, then the local advice.
    """
    if within_host and within_host.grade == "probe":
        return within_host
    if across_hosts and across_hosts.actionable:
        return across_hosts
    return within_host or across_hosts


def _narrowed_to(observation: Observation, advice: Advice | None) -> Advice | None:
    """Limit the advice to those of its GPUs that this observation covers. If it covers none, leave it as it is.

    Ranks with no known launcher are observed one GPU at a time, so advice may name GPUs of other observations.
    """
    if advice is None:
        return None
    observed_gpus = tuple(track.index for track in observation.tracks if track.index in advice.gpus)
    return advice._replace(gpus=observed_gpus) if observed_gpus else advice


def _working(tracks: Sequence[GpuTrack]) -> list[GpuTrack]:
    """Return the GPUs that answer and have done some work for their job."""
    return [track for track in tracks if track.gpu.status == "ok" and track.activity.worked_s]
