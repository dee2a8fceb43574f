"""The link to one host: connect, notice when it falls silent or is lost, and connect again."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gputop.collectors.fleet_source import connecting, silent_sample, time_after
from gputop.collectors.ssh.child import Children
from gputop.collectors.ssh.clock import ClockSkew
from gputop.collectors.ssh.feed import (
    START_TIMEOUT_S,
    FeedConnection,
    FeedEnded,
    error_lines,
    remote_argv,
    remote_script,
    safe_sentence,
)
from gputop.samples import Gpu, Host, HostStatus, Process, Sample

STALE_AFTER_S = 2  # beyond the interval: a hung GPU makes a sample 1 s late, and a busy network another
LOST_AFTER_S = 20  # beyond the interval: then a new connection is likelier to work than the old one
SLOW_LOGIN_S = 8  # then the next route is tried, or if there is none the host is shown as stale
LOGIN_TIMEOUT_S = 25
SLOW_START_S = 15  # a report waits no longer than this for the first reading after a login
FIRST_READING_TIMEOUT_S = 3 * START_TIMEOUT_S  # the user's command, gputop and nvidia-smi may each take their time
REPEAT_STATUS_EVERY_S = 2
FIRST_RETRY_S = 1
MAX_RETRY_S = 15
MAX_RETRY_AFTER_LOGIN_S = 60  # where the login works and nothing else does, each try costs the host more
MAX_COUNTED_FAILURES = 10  # by then the delay has reached its maximum
RETRY_JITTER = 0.25  # so that hosts which were lost together do not all reconnect together
STABLE_AFTER_S = 30  # a connection that lasted this long starts the back-off afresh
NEGLIGIBLE_SKEW_S = 2  # a smaller offset of the host's clock is not applied to the start times of its processes
MIN_SPACING_SHARE = 0.25  # of the interval; a sample that follows another more closely is merged into the next
MAX_MERGED_EVENTS = 200
STOPPED_ANSWERING = "It has stopped answering."


class Failure(NamedTuple):
    """Why a connection failed or ended."""

    reason: str
    retry_s: float | None = None  # the delay before the next try, in place of the usual back-off
    refused_by_jump_host: bool = False  # other hosts may be behind the same one


class Route(NamedTuple):
    """One way to run a command on a host."""

    via: str  # its name for the user: ssh, srun or local
    argv: Sequence[str]  # the command to run on the host is appended to this
    explain: Callable[[list[str]], Failure | None] = lambda _: None  # why a login failed, from standard error
    environment: Mapping[str, str] = os.environ
    command: str = ""  # how to start gputop there, to be tried first


SampleFilter = Callable[[Sample, FeedConnection], Sample]  # returns the part of a sample to show, or raises WrongRoute


class WrongRoute(FeedEnded):
    """The login worked, but the GPUs that the user asked for cannot be seen by this route."""


class _SampleLocalizer:
    """Rewrites one connection's samples to this machine's clock and to the user's name for the host."""

    def __init__(self, name: str, via: str) -> None:
        self._name, self._via = name, via
        self._skew = ClockSkew()
        self._start_shift_s: float | None = None  # added to the processes' start times; fixed by the first sample
        # The last records as they came and as rewritten. Reusing these saves memory and work at each sample.
        self._remote_host: Host | None = None
        self._local_host = Host()
        self._remote_processes: tuple[Process, ...] = ()
        self._local_processes: tuple[Process, ...] = ()

    def localize(self, sample: Sample, feed: FeedConnection, arrived_s: float) -> Sample:
        """Return the sample with local times, and with the host's name and route filled in."""
        time_s = self._skew.local_time_s(sample.time_s, arrived_s)
        if self._start_shift_s is None:
            offset_s = self._skew.offset_s
            self._start_shift_s = round(offset_s) if abs(offset_s) > NEGLIGIBLE_SKEW_S else 0
        if sample.host != self._remote_host:
            via = f"{self._via}+nvidia-smi" if feed.smi_reader else self._via
            self._remote_host = sample.host
            self._local_host = sample.host._replace(
                name=self._name, status="ok", reason=None, work_has_left=False, via=via, simulated=feed.is_simulated
            )
        processes = self._shifted(sample.processes, self._start_shift_s) if self._start_shift_s else sample.processes
        progress = tuple(record.shifted(self._start_shift_s) for record in sample.progress)
        return sample._replace(time_s=time_s, host=self._local_host, processes=processes, progress=progress)

    def _shifted(self, processes: tuple[Process, ...], shift_s: float) -> tuple[Process, ...]:
        """Return the processes with `shift_s` added to their start times."""
        if processes != self._remote_processes:
            self._remote_processes = processes
            self._local_processes = tuple(
                process
                if process.started_s is None
                else process._replace(started_s=round(process.started_s + shift_s, 3))
                for process in processes
            )
        return self._local_processes


class Link:
    """Keeps one remote host connected, and collects its samples in `new_samples`.

    A route is a way to reach the host, such as ssh or srun. The routes are tried in order.
    """

    def __init__(
        self, name: str, routes: Sequence[Route], narrow: SampleFilter, interval_s: float, now_s: float
    ) -> None:
        self.name = name
        self.last = connecting(name, now_s, routes[0].via)  # the latest sample
        self.new_samples = [self.last]  # the caller empties this and `notes`
        self.notes: list[str] = []
        self.feed: FeedConnection | None = None  # while connected
        self.last_failure: Failure | None = None
        self.first_login_took_s: float | None = None
        self.connected_s = now_s  # when the latest connection was started
        self.reconnect_s = now_s  # when the next connection is due
        self._routes, self._narrow, self._interval_s = routes, narrow, interval_s
        self._route_index = 0
        self._route_has_worked = False
        self._earlier_reasons: list[str] = []  # why the routes before this one failed
        self._failures_in_a_row = 0
        self._received_s = now_s  # when the last sample arrived, or else the connection was started
        self._localizer = _SampleLocalizer(name, routes[0].via)
        self._is_first_sample = True  # of this connection
        self._skipped: Sample | None = None  # its energy and events go into the next sample

    @property
    def _route(self) -> Route:
        return self._routes[self._route_index]

    @property
    def _can_try_next_route(self) -> bool:
        """Whether there is a further route, and the current one has never given a sample."""
        return not self._route_has_worked and self._route_index + 1 < len(self._routes)

    def connect(self, children: Children, now_s: float) -> None:
        """Start a connection by the current route, without waiting for it."""
        route = self._route
        self.connected_s = self._received_s = now_s
        self._localizer, self._is_first_sample, self._skipped = _SampleLocalizer(self.name, route.via), True, None
        argv = [*route.argv, *remote_argv(self._interval_s)]
        try:
            child = children.start(argv, route.environment, remote_script(route.command, self._interval_s))
        except OSError as error:
            self._fail(Failure(f"Cannot run {argv[0]}: {error.strerror}."), now_s, had_logged_in=False)
        else:
            self.feed = FeedConnection(child, self.notes.append)

    def poll(self, children: Children, now_s: float) -> None:
        """Add the samples that have arrived to `new_samples`, and end the connection if it has failed.

        While the host is stale or lost, a sample with that status is added every few seconds.
        """
        feed = self.feed
        if feed and (failure := self._read(feed, now_s)):
            children.end(feed.child)
            self.feed = None
            self._fail(failure, now_s, feed.has_logged_in)
        host = self.last.host
        is_repeat_due = now_s - self.last.time_s >= max(REPEAT_STATUS_EVERY_S, self._interval_s)
        if host.status in ("stale", "lost") and is_repeat_due:
            self.set_status(host.status, host.reason, now_s, host.work_has_left)

    def fail_untried(self, failure: Failure, now_s: float) -> None:
        """Fail this host without trying it, because other hosts met a failure such as a jump host's refusal."""
        reason = f"Not tried, because other hosts failed: {failure.reason}"
        self._fail(failure._replace(reason=reason), now_s, had_logged_in=False)

    def set_status(self, status: HostStatus, reason: str | None, now_s: float, work_has_left: bool = False) -> None:
        """Add a sample without figures, which says that the host is stale or lost, and why."""
        self.last = silent_sample(self.last, time_after(self.last, now_s), status, reason, work_has_left)
        self.new_samples.append(self.last)

    def _read(self, feed: FeedConnection, now_s: float) -> Failure | None:
        """Add the samples that have arrived. Return a Failure if the connection has ended or should be given up."""
        data = feed.child.read()
        if data is None:
            return self._explain_exit(feed)
        try:
            for sample in feed.samples(data, now_s):
                self._received_s = now_s
                self._add(self._localizer.localize(self._narrow(sample, feed), feed, now_s))
        except FeedEnded as error:
            if isinstance(error, WrongRoute):
                feed.has_logged_in = False  # so that the next route is tried
            return Failure(str(error))
        if feed.has_logged_in and self.first_login_took_s is None:
            self.first_login_took_s = now_s - self.connected_s
        return self._check_silence(feed, now_s)

    def _check_silence(self, feed: FeedConnection, now_s: float) -> Failure | None:
        """Mark the host as stale if it has been silent for a while, or return a Failure if for too long.

        The limits depend on whether the connection is giving samples, is starting up, or is still logging in.
        """
        status, silent_s = self.last.host.status, now_s - self._received_s
        if feed.has_samples:
            if silent_s > self._interval_s + LOST_AFTER_S:
                return Failure(STOPPED_ANSWERING)
            if silent_s > self._interval_s + STALE_AFTER_S and status == "ok":
                self.set_status("stale", STOPPED_ANSWERING, now_s)
        elif feed.has_logged_in:
            if silent_s > FIRST_READING_TIMEOUT_S:
                return Failure("The login worked, but no reading came.")
            if silent_s > SLOW_START_S and status == "connecting":
                self.set_status("stale", "The login worked, but no reading has come yet.", now_s)
        elif silent_s > SLOW_LOGIN_S:
            reason = f"It does not answer {self._route.via}."
            if silent_s > LOGIN_TIMEOUT_S or self._can_try_next_route:
                return Failure(reason)
            if status == "connecting":
                self.set_status("stale", " ".join([*self._earlier_reasons, reason]), now_s)
        return None

    def _explain_exit(self, feed: FeedConnection) -> Failure:
        """Return why the local ssh or srun has exited, from its standard error or else its exit status."""
        lines = error_lines(feed.child)
        last_line = lines[-1] if lines else ""
        if feed.has_logged_in:
            return Failure(safe_sentence(f"The connection has closed. {last_line}"))
        exit_text = f"{self._route.via} ended with status {feed.child.process.returncode}"
        return self._route.explain(lines) or Failure(safe_sentence(last_line or exit_text))

    def _fail(self, failure: Failure, now_s: float, had_logged_in: bool) -> None:
        """Handle a failed connection: go on to the next way of reaching the host, or mark it lost and schedule a retry.

        The next way is tried only if the login failed. The retry delay doubles with each failure in a row, up to a
        maximum that is higher if the login works but no sample ever comes.
        """
        self.last_failure = failure
        if not had_logged_in and self._can_try_next_route:
            self._route_index += 1
            self._earlier_reasons.append(failure.reason)
            return
        worked_for_s = self._received_s - self.connected_s
        if worked_for_s > STABLE_AFTER_S:
            self._failures_in_a_row = 0
        self._failures_in_a_row = min(self._failures_in_a_row + 1, MAX_COUNTED_FAILURES)
        max_delay_s = MAX_RETRY_AFTER_LOGIN_S if had_logged_in and worked_for_s == 0 else MAX_RETRY_S
        delay_s = failure.retry_s or min(FIRST_RETRY_S * 2 ** (self._failures_in_a_row - 1), max_delay_s)
        self.reconnect_s = now_s + delay_s * random.uniform(1 - RETRY_JITTER, 1 + RETRY_JITTER)
        self.set_status("lost", " ".join([*self._earlier_reasons, failure.reason]), now_s)

    def _add(self, sample: Sample) -> None:
        """Add a sample, whose time is already on the local clock, to `new_samples`.

        A delayed sample is skipped if its time is before or too soon after the last one's. Its energy and events are
        then added to the next sample, so that they are not lost.
        """
        if self._skipped:
            sample, self._skipped = _with_energy_and_events_of(self._skipped, sample), None
        min_spacing_s = self._interval_s * MIN_SPACING_SHARE if self.last.host.status == "ok" else 0
        if self._is_first_sample:
            self._is_first_sample, self._route_has_worked, self._earlier_reasons = False, True, []
            sample = sample._replace(time_s=time_after(self.last, sample.time_s))
        elif sample.time_s <= self.last.time_s + min_spacing_s:
            self._skipped = sample
            return
        self.last = sample
        self.new_samples.append(sample)


def _with_energy_and_events_of(skipped: Sample, sample: Sample) -> Sample:
    """Add the energy and events of a skipped sample to the next one, since each counts only from the one before."""
    skipped_j = {gpu.device.index: gpu.reading.energy_j for gpu in skipped.gpus if gpu.reading}
    gpus = tuple(_with_more_energy(gpu, skipped_j.get(gpu.device.index)) for gpu in sample.gpus)
    return sample._replace(gpus=gpus, events=(*skipped.events, *sample.events)[-MAX_MERGED_EVENTS:])


def _with_more_energy(gpu: Gpu, extra_j: float | None) -> Gpu:
    """Add joules to a GPU's reading, unless its own energy is unknown."""
    if not extra_j or gpu.reading is None or gpu.reading.energy_j is None:
        return gpu
    return gpu._replace(reading=gpu.reading._replace(energy_j=round(gpu.reading.energy_j + extra_j, 2)))
