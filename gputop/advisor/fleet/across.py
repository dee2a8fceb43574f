"""The rules that must look beyond their host: the straggler, and what a job's other hosts explain.

Each host holds its own GPUs against a few of the others', so the work grows with the fleet and not with its square.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from statistics import median

from gputop.advisor.advice import Advice
from gputop.advisor.fleet.spans import Part
from gputop.advisor.observation import Observation
from gputop.advisor.rules import Rule
from gputop.advisor.rules.hang import LIMIT_S, hang
from gputop.advisor.rules.idle_holder import idle_holder
from gputop.advisor.rules.straggler import (
    CHECK_THE_CARD,
    FALLEN_SHARE,
    RULE,
    Lag,
    Thirds,
    Window,
    late,
    overloaded,
    slow_clock,
    straggler,
    windows,
)
from gputop.advisor.session.history import mean
from gputop.advisor.session.track import GpuTrack
from gputop.units import count, index_ranges, watts

PEERS = 7  # GPUs of other hosts: enough for a median that a second straggler does not move
ELSEWHERE = (-1,)  # advice on no GPU of this host is not reported here, but holds back what it explains
WHOLE_HOST = "Move the job off this host, and have its cooling and its power supply checked."


class Contrast(Window):
    """Suspects against their peers on other hosts. A host's own GPUs may all be slow alike."""

    def __init__(self, window: Window, suspects: Sequence[GpuTrack], peers: Sequence[GpuTrack]) -> None:
        super().__init__([*suspects, *peers], window.start_s)
        self._figures, self._suspects, self._peers = window._figures, suspects, peers

    def outlier(self, metric: str, sign: int) -> tuple[GpuTrack, Thirds, Thirds] | None:
        if not all(self.of(track, metric) for track in self.ranks):
            return None
        odd = min(self._suspects, key=lambda track: sign * sum(self.of(track, metric)))
        return odd, self.of(odd, metric), [median(part) for part in zip(*(self.of(t, metric) for t in self._peers))]

    def others(self, odd: GpuTrack, metric: str) -> float | None:
        means = [value for track in self._peers if (value := mean(self.of(track, metric)))]
        return median(means) if means else None


def has_stopped(seen: Observation) -> bool:
    """For as long as a hang takes, by all that its own host shows."""
    if advice := hang(seen, {}):
        return not advice.waiting
    signs_s = [track.activity.quiet_since_s or seen.time_s for track in seen.tracks]
    signs_s += filter(None, (seen.job.wrote_at_s, seen.job.compiled_at_s) if seen.job else ())
    return seen.time_s - max(signs_s) >= LIMIT_S


class Across:
    """One run of the rules on one host's part of a job."""

    def __init__(self, seen: Observation, part: Part, others: Sequence[Part], is_sure: bool) -> None:
        self._seen, self._part, self._is_sure = seen, part, is_sure
        self._heard = [other for other in others if other.session.host.status == "ok"]
        self._silent = [other.host for other in others if other.session.host.status != "ok"]
        self._others = others

    @property
    def rules(self) -> Mapping[Rule, Rule]:
        """Each stands in for a rule of one host."""
        sure: dict[Rule, Rule] = {hang: self._hang, idle_holder: self._idle_holder} if self._is_sure else {}
        return {straggler: self._straggler, **sure}

    def _hang(self, seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
        advice = hang(seen, earlier)
        if advice is None or not advice.actionable:
            return advice
        if alive := next((other for other in self._heard if not other.has_stopped), None):
            return Advice(advice.rule, "info", f"It waits for {alive.host}, where the job still shows life")
        silent = [f"{name}, which has a part of the job, does not answer" for name in self._silent[:2]]
        return advice._replace(evidence=(*advice.evidence, *silent))

    def _idle_holder(self, seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
        return None if any(other.waits for other in self._heard) else idle_holder(seen, earlier)

    def _straggler(self, seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
        here, across = straggler(seen, earlier), self._lag
        advice = here if here and (here.grade == "probe" or not (across and across.actionable)) else across
        if not self._is_sure:
            return self._own_share(seen, advice)
        if advice and advice.actionable:
            self._part.lag = advice
            return self._own_share(seen, advice)
        if theirs := next((other.lag for other in (self._part, *self._heard) if other.lag), None):
            return theirs._replace(gpus=ELSEWHERE)
        return advice

    @staticmethod
    def _own_share(seen: Observation, advice: Advice | None) -> Advice | None:
        """Ranks that are not known to have one launcher are observed one by one."""
        own = tuple(track.index for track in seen.tracks if advice and track.index in advice.gpus)
        return advice._replace(gpus=own) if advice and own else advice

    @cached_property
    def _lag(self) -> Advice | None:
        own = _at_work(self._part.tracks)
        if len(names := {track.gpu.device.name for track in own}) != 1:
            return None
        peers = [track for track in self._peers() if track.gpu.device.name in names][:PEERS]
        for window in windows([*own, *peers], self._seen.time_s) if peers else ():
            for sign in (slow_clock, self._late, overloaded):
                if found := sign(contrast := Contrast(window, own, peers)):
                    slow = [track for track in own if sign(Contrast(window, [track], peers))]
                    return self._advice(contrast, slow, peers, *found)
                if sign(Contrast(window, peers, own)):  # then these wait, which a later sign would misread
                    return None
        return None

    def _late(self, window: Window) -> tuple[GpuTrack, Lag] | None:
        return late(self._seen, window)

    def _peers(self) -> Iterator[GpuTrack]:
        """From all over the job, as a whole rack may be slow."""
        hosts = [_at_work(other.tracks) for other in self._heard[:: max(len(self._heard) // PEERS, 1)]]
        return (tracks[-1 - turn] for turn in range(PEERS) for tracks in hosts if turn < len(tracks))

    def _advice(
        self, window: Contrast, slow: Sequence[GpuTrack], peers: Sequence[GpuTrack], worst: GpuTrack, lag: Lag
    ) -> Advice | None:
        host, gpus = self._part.host, tuple(track.index for track in slow)
        is_whole = len(slow) == len(self._part.tracks) > 1
        who = host if is_whole else f"GPU {index_ranges(list(gpus))} of {host}"
        if not self._is_sure:
            title = f"If it shares a job with {self._heard[0].host}, {who} holds it back: {lag.title}"
            return Advice(RULE, "info", title, (lag.evidence,), gpus=gpus) if lag.sure else None
        before_w, now_w = median(track.activity.working_power_w for track in peers), window.others(worst, "power_w")
        evidence = [f"{lag.evidence}, over {self._seen.length(self._seen.time_s - window.start_s)}"]
        if fell := now_w is not None and now_w <= FALLEN_SHARE * before_w:
            evidence.append(f"the other hosts' GPUs fell from {watts(before_w)} to {watts(now_w)}: they wait for it")
        waiting = sum(len(part.tracks) for part in (self._part, *self._others)) - len(slow)
        action = lag.action.replace("this rank", "this host") if is_whole else lag.action
        return Advice(
            RULE,
            "warning" if lag.sure or fell else "suggestion",
            f"{who} holds {count(waiting, 'other GPU')} back: {lag.title}",
            tuple(evidence),
            WHOLE_HOST if is_whole and lag.action == CHECK_THE_CARD else action,
            lag.paste,
            confidence="high" if lag.sure else "medium",
            grade="nvml" if worst.last_reading.sm_active_pct is None else "counters",
            effect={"speedup": lag.gain},
            gpus=gpus,
        )


def _at_work(tracks: Sequence[GpuTrack]) -> list[GpuTrack]:
    return [track for track in tracks if track.gpu.status == "ok" and track.activity.worked_s]
