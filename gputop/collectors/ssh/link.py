"""One host: it is connected to, falls silent, is lost, and is tried again."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gputop.collectors.fleet_source import connecting, unheard
from gputop.collectors.ssh.child import Children
from gputop.collectors.ssh.clock import Skew
from gputop.collectors.ssh.feed import START_WITHIN_S, Ended, FeedConnection, error_lines, script, told, words
from gputop.samples import Host, HostStatus, Process, Sample

STALE_AFTER_S = 2  # beyond the interval: a wedged GPU makes a tick 1 s late, and a busy network another
LOST_AFTER_S = 20  # beyond the interval: then a new connection is likelier to work than the old one
LOGIN_WITHIN_S, LOGIN_GIVEN_UP_S = 8, 25  # after the first it is stale, or another route is taken if there is one
START_TOLD_S = 15  # a report waits no longer than this for a host that is logged in to
SILENCE_TOLD_EVERY_S = 2
FIRST_RETRY_S, LAST_RETRY_S = 1, 15
LAST_RESTART_S = 60  # where the login works and nothing else does, each try costs the host more
STEADY_S = 30  # a connection that lasted this long starts the back-off afresh
SKEW_IGNORED_S = 2  # in the time at which a process started
LEAST_STEP_SHARE = 0.25  # of the interval
EVENTS_CARRIED = 200


class Failure(NamedTuple):
    reason: str
    retry_s: float | None = None  # instead of the back-off
    is_on_the_way: bool = False  # a jump host refused, which others may have to pass too


class Route(NamedTuple):
    via: str
    argv: Sequence[str]  # the words of the command to run on the host follow
    explain: Callable[[list[str]], Failure | None] = lambda _: None  # from its standard error, if it did not get in
    environment: Mapping[str, str] = os.environ
    command: str = ""  # how to start gputop there, to be tried first


Narrow = Callable[[Sample, FeedConnection], Sample]  # may raise WrongRoute


class WrongRoute(Ended):
    """What is wanted cannot be seen from there."""


class Link:
    def __init__(self, name: str, routes: Sequence[Route], narrow: Narrow, interval_s: float, now_s: float) -> None:
        self.name, self._routes, self._narrow, self._interval_s = name, routes, narrow, interval_s
        self.last = connecting(name, now_s, routes[0].via)
        self.news = [self.last]
        self.notes: list[str] = []
        self.feed: FeedConnection | None = None
        self.failure: Failure | None = None  # the last
        self.login_s: float | None = None  # how long the first took
        self.due_s = self.started_s = self._heard_s = now_s
        self._route = self._failures = 0
        self._has_worked = False  # by this route
        self._reasons: list[str] = []  # of the routes before it
        self._skew, self._skipped = Skew(), list[Sample]()
        self._hosts: dict[Host, Host] = {}
        self._shift_s: float | None = None
        self._processes: tuple[tuple[Process, ...], tuple[Process, ...]] = (), ()  # as they came, and shifted

    def connect(self, children: Children, now_s: float) -> None:
        route = self._routes[self._route]
        self.started_s = self._heard_s = now_s
        self._skew, self._skipped, self._hosts, self._shift_s = Skew(), [], {}, None
        argv, text = [*route.argv, *words(self._interval_s)], script(route.command, self._interval_s)
        try:
            self.feed = FeedConnection(children.start(argv, route.environment, text), self.notes.append)
        except OSError as error:
            self._fail(Failure(f"Cannot run {argv[0]}: {error.strerror}."), now_s, got_in=False)

    def look(self, children: Children, now_s: float) -> None:
        """Whatever it has to tell is added to `news`."""
        if (feed := self.feed) and (failure := self._read(feed, now_s)):
            children.end(feed.child)
            self.feed = None
            self._fail(failure, now_s, feed.has_logged_in)
        host = self.last.host
        if host.status in ("stale", "lost") and now_s - self.last.time_s >= max(SILENCE_TOLD_EVERY_S, self._interval_s):
            self.tell(host.status, host.reason, now_s)

    def spare(self, failure: Failure, now_s: float) -> None:
        """Takes another host's failure for its own."""
        self._fail(failure._replace(reason=f"Not tried, as others fared so: {failure.reason}"), now_s, got_in=False)

    def tell(self, status: HostStatus, reason: str | None, now_s: float) -> None:
        self.last = unheard(self.last, round(max(now_s, self.last.time_s + 0.001), 3), status, reason)
        self.news.append(self.last)

    def _read(self, feed: FeedConnection, now_s: float) -> Failure | None:
        if (data := feed.child.read()) is None:
            return self._why_ended(feed)
        try:
            for sample in feed.samples(data, now_s):
                self._heard_s = now_s
                self._add(sample, feed, now_s)
        except Ended as ended:
            feed.has_logged_in &= not isinstance(ended, WrongRoute)
            return Failure(str(ended))
        if feed.has_logged_in and self.login_s is None:
            self.login_s = now_s - self.started_s
        return self._judge_silence(feed, now_s - self._heard_s, now_s)

    def _judge_silence(self, feed: FeedConnection, silent_s: float, now_s: float) -> Failure | None:
        status = self.last.host.status
        if feed.has_samples:
            if silent_s > self._interval_s + LOST_AFTER_S:
                return Failure("It has stopped answering.")
            if silent_s > self._interval_s + STALE_AFTER_S and status == "ok":
                self.tell("stale", "It has stopped answering.", now_s)
        elif feed.has_logged_in:
            if silent_s > 3 * START_WITHIN_S:
                return Failure("It takes the login, but gives no reading.")
            if silent_s > START_TOLD_S and status == "connecting":
                self.tell("stale", "It takes the login, but has given no reading yet.", now_s)
        elif silent_s > LOGIN_WITHIN_S:
            reason = f"It does not answer {self._routes[self._route].via}."
            if silent_s > LOGIN_GIVEN_UP_S or self._has_other_route:
                return Failure(reason)
            if status == "connecting":
                self.tell("stale", " ".join([*self._reasons, reason]), now_s)
        return None

    @property
    def _has_other_route(self) -> bool:
        return not self._has_worked and self._route + 1 < len(self._routes)

    def _why_ended(self, feed: FeedConnection) -> Failure:
        route, lines, status = self._routes[self._route], error_lines(feed.child), feed.child.process.returncode
        if feed.has_logged_in:
            return Failure(told(f"The connection has closed. {' '.join(lines[-1:])}"))
        return route.explain(lines) or Failure(told(lines[-1] if lines else f"{route.via} ended with status {status}"))

    def _fail(self, failure: Failure, now_s: float, got_in: bool) -> None:
        self.failure = failure
        if not got_in and self._has_other_route:
            self._route += 1
            self._reasons.append(failure.reason)
            return
        self._failures = 1 if self._heard_s - self.started_s > STEADY_S else min(self._failures + 1, 10)
        most_s = LAST_RESTART_S if got_in and self._heard_s == self.started_s else LAST_RETRY_S
        wait_s = failure.retry_s or min(FIRST_RETRY_S * 2 ** (self._failures - 1), most_s)
        self.due_s = now_s + wait_s * random.uniform(0.75, 1.25)  # hosts that were lost together do not return so
        self.tell("lost", " ".join([*self._reasons, failure.reason]), now_s)

    def _add(self, sample: Sample, feed: FeedConnection, now_s: float) -> None:
        time_s = self._skew.local_s(sample.time_s, now_s)
        sample = self._narrow(sample, feed)
        least_s = self._interval_s * LEAST_STEP_SHARE if self.last.host.status == "ok" else 0
        if self._shift_s is None:  # the first of a connection
            self._shift_s = round(self._skew.offset_s) if abs(self._skew.offset_s) > SKEW_IGNORED_S else 0
            self._processes, self._has_worked, self._reasons = ((), ()), True, []
            time_s = round(max(time_s, self.last.time_s + 0.001), 3)
        elif time_s <= self.last.time_s + least_s:  # it was held up, and its time has been told of already
            self._skipped = [_with_totals_of(self._skipped, sample)]
            return
        if self._shift_s and sample.processes != self._processes[0]:
            self._processes = sample.processes, tuple(_started_later(p, self._shift_s) for p in sample.processes)
        if sample.host not in self._hosts:
            via = self._routes[self._route].via + "+nvidia-smi" * bool(feed.smi)
            host = sample.host._replace(name=self.name, status="ok", reason=None, via=via)
            self._hosts = {sample.host: host._replace(simulated=bool(feed.origin and feed.origin.simulated))}
        processes = self._processes[1] if self._shift_s else sample.processes
        self.last = _with_totals_of(self._skipped, sample)._replace(
            time_s=time_s, host=self._hosts[sample.host], processes=processes
        )
        self._skipped = []
        self.news.append(self.last)


def _started_later(process: Process, by_s: float) -> Process:
    return process if process.started_s is None else process._replace(started_s=round(process.started_s + by_s, 3))


def _with_totals_of(skipped: Sequence[Sample], sample: Sample) -> Sample:
    """Energy and events are counted since the reading before, so those of a reading that is left out carry over."""
    for earlier in skipped:
        carried = {gpu.device.index: gpu.reading.energy_j for gpu in earlier.gpus if gpu.reading}
        gpus = tuple(
            gpu._replace(reading=gpu.reading._replace(energy_j=round(gpu.reading.energy_j + energy_j, 2)))
            if gpu.reading and gpu.reading.energy_j is not None and (energy_j := carried.get(gpu.device.index))
            else gpu
            for gpu in sample.gpus
        )
        sample = sample._replace(gpus=gpus, events=(*earlier.events, *sample.events)[-EVENTS_CARRIED:])
    return sample
