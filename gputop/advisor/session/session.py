"""A running fold over every sample. Screens and reports read it, and nothing else."""

from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from gputop.advisor.accounting.billing import billing
from gputop.advisor.advice import Advice
from gputop.advisor.findings import Findings
from gputop.advisor.observation import LEAST_STEPS, Observation, Surroundings, joint_phase
from gputop.advisor.rules import advise
from gputop.advisor.session.job import Job
from gputop.advisor.session.phases import PhaseName
from gputop.advisor.session.ranks import lookalikes, waiting_ceiling_w
from gputop.advisor.session.skim import GLANCE, Skim, gap_for
from gputop.advisor.session.steps import StepLog
from gputop.advisor.session.track import GpuTrack
from gputop.catalog import Catalog, Price
from gputop.config import Config
from gputop.samples import Event, Gpu, Host, HostLoad, Origin, Placement, Process, Sample, Usage
from gputop.units import MIB, count

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog

ADVISE_EVERY_S = 5
ADVISE_AT_FIRST = (30, 2)  # for the first seconds, this often: the user is waiting
AT_EASE_LATER_S = 10  # for a recorder, while nothing happens
BYSTANDER_S = 60  # a job that has not used the GPU for this long, beside one that has, does not share its figures
EMPTY_BYTES = 100 * MIB  # less than any CUDA context takes
CENSUS_EVERY_S = 2.5  # figures that have not changed are still news about how long they have held
LOADS_KEPT = 15
ENDED_JOBS_KEPT = 200
EVENTS_KEPT = 200


def _identity(gpu: Gpu) -> tuple[str | None, str | None]:
    return gpu.device.uuid, gpu.device.name


def _is_of(gpus: Sequence[Gpu], track: GpuTrack) -> bool:
    """Whether all are that GPU, as it was."""
    devices, _, _, statuses, _ = zip(*gpus)
    return devices.count(track.gpu.device) == statuses.count(track.gpu.status) == len(gpus)


class Session:
    def __init__(self, origin: Origin, config: Config, catalog: Catalog, users: Collection[str] = ()) -> None:
        self.origin, self.config, self.catalog = origin, config, catalog
        self.users = users
        self.began_s = self.time_s = 0.0
        self.samples = 0
        self.host, self.load = Host(), HostLoad()
        self.jobs: dict[str, Job] = {}
        self.ended_jobs: dict[str, Job] = {}
        self.servers: dict[str, ServerLog] = {}  # by URL
        self.ended_jobs_kept = ENDED_JOBS_KEPT
        self.jobs_dropped = self.events_dropped = 0  # the oldest, to keep memory bounded. Only shown jobs count
        self.users_seen: set[str] = set()  # of those that -u names
        self.events: deque[tuple[float, Event]] = deque(maxlen=EVENTS_KEPT)
        self.attached: set[str] = set()  # the jobs of the pid that the user attached to
        self.replaced_at_s: dict[int, float] = {}  # by index: when another card took it
        self.findings = Findings()
        self.skim: Skim | None = None
        self.at_ease = False
        self.observations: list[Observation] = []
        self._tracks: dict[int, GpuTrack] = {}
        self._census: object = None
        self._census_s = 0.0
        self._loads: deque[HostLoad] = deque(maxlen=LOADS_KEPT)
        self._advice_due_s = 0.0
        self._has_slurm_jobs = False

    @property
    def tracks(self) -> list[GpuTrack]:
        return [self._tracks[index] for index in sorted(self._tracks)]

    @property
    def shown_tracks(self) -> list[GpuTrack]:
        """With -u, only the GPUs that those users' jobs have had."""
        return [track for track in self.tracks if track.shown_shares or not self.users]

    @property
    def billing(self) -> str:
        return billing(self.config, self.tracks, self._has_slurm_jobs)

    @property
    def dropped_notes(self) -> list[str]:
        """Return a sentence on what a long session no longer lists, so that no list is taken for the whole."""
        dropped = {"ended job": self.jobs_dropped, "event": self.events_dropped, "past finding": self.findings.dropped}
        counts = ", ".join(count(number, noun) for noun, number in dropped.items() if number)
        return [f"The session is too long to list everything. Left out of its lists: {counts}."] if counts else []

    @property
    def duration_s(self) -> float:
        return round(self.time_s - self.began_s, 3)

    def job(self, job_id: str | None) -> Job | None:
        return self.jobs.get(job_id or "") or self.ended_jobs.get(job_id or "")

    @property
    def all_jobs(self) -> list[Job]:
        """Those that have ended, and then those that run."""
        return [*self.ended_jobs.values(), *self.jobs.values()]

    def shows(self, job: Job) -> bool:
        """Whether the user asked to see it. Others on the same GPUs still count for the advice."""
        is_attached = self.origin.attached_pid is None or job.id in self.attached
        return is_attached and (not self.users or any(process.user in self.users for process in job.processes))

    def shown_jobs(self) -> list[Job]:
        """Of those that run."""
        return list(filter(self.shows, self.jobs.values()))

    def tracks_of(self, job: Job) -> list[GpuTrack]:
        return [self._tracks[index] for index in job.gpus if index in self._tracks]

    def shown_servers(self) -> "list[ServerLog]":
        """With those whose job is not known, or has ended."""
        hidden = self.jobs.keys() - {job.id for job in self.shown_jobs()} if self.servers else ()
        return [log for log in self.servers.values() if log.job_id not in hidden]

    def has_own_gpus(self, job: Job) -> bool:
        """No other job computes on them, even one that now rests."""
        gpus, others = set(job.gpus), (each for each in self.jobs.values() if each is not job)
        held = (placed for each in others for placed in each.placements if placed.gpu in gpus)
        is_sliced = any(track.gpu.health.mig_mode for track in self.tracks_of(job))
        return all(placed.only_draws for placed in held) and not is_sliced

    def phase_of(self, job: Job) -> PhaseName:
        tracks = self.tracks_of(job)
        if not tracks and job.steps:
            return "steady" if (job.steps.most("timed_steps") or 0) >= LEAST_STEPS else "warming"
        bystander = bool(tracks) and all(track.tenants and job.id not in track.tenants for track in tracks)
        return "idle" if bystander and job.busy_at_s is None else joint_phase(tracks)

    def add(self, sample: Sample) -> None:
        if not self.samples:
            self.began_s = sample.time_s
        self.samples += 1
        self.time_s = time_s = sample.time_s
        if self.host.status != "ok" and sample.host.status == "ok":
            for returned in self._tracks.values():
                returned.resume(time_s)
        self.host, self.load = sample.host, sample.load
        self._loads.append(sample.load)
        changed = False
        for gpu in sample.gpus:
            track = self._tracks.get(gpu.device.index)
            if track is None or (track.gpu.device is not gpu.device and track.gpu.device != gpu.device):
                track = self._identify(sample, gpu)
            changed |= gpu.status != track.gpu.status or gpu.health.recovery_action != track.gpu.health.recovery_action
            track.add(time_s, gpu)
        if sample.host.status != "ok":  # silence says nothing of its GPUs or its jobs
            for silent in self._tracks.values() if changed else ():
                silent.update_phase(time_s)
            return
        for event in sample.events:
            self.events_dropped += len(self.events) == EVENTS_KEPT
            self.events.append((time_s, event))
            if event.kind == "xid" and event.gpu in self._tracks:
                self._tracks[event.gpu].hardware.add_xid(time_s, event.code)
                changed = True
        if sample.processes or self.jobs:
            changed |= self._take_census(sample)
        if sample.probes:
            changed |= self._add_probes(sample)
        if sample.servers or self.servers:
            changed |= self._add_servers(sample)
        if self.skim is None:
            if changed or self._is_advice_due():
                self._advise()
        elif changed or (
            self.samples % GLANCE == 0 and self.skim.wants_look(self.samples, self.tracks, self.findings.undecided)
        ):
            self._advise()

    def add_all(self, samples: Sequence[Sample]) -> None:
        """For skimming. The rules see only the last, unless a process, an event or another GPU comes before it."""
        parts = dict(zip(Sample._fields, (part[:-1] for part in zip(*samples))))
        times, gpus, by_gpu = parts["time_s"], parts["gpus"], list(zip(*parts["gpus"]))
        plain = not (self.jobs or any(parts["processes"]) or any(parts["events"]) or any(parts["servers"]))
        if plain and set(map(len, gpus)) == {len(self._tracks)} and all(map(_is_of, by_gpu, self.tracks)):
            for track, each in zip(self.tracks, by_gpu):
                track.add_all(times, each)
            self.samples += len(times)
            samples = samples[-1:]
        for sample in samples:
            self.add(sample)

    def skim_if_long(self, done_share: float) -> None:
        """Takes how much of a recording this is so far."""
        looks = min(self.samples, self.duration_s / ADVISE_EVERY_S)
        if done_share and (gap := gap_for(self.samples / done_share, len(self._tracks), looks / done_share)):
            self.skim = self.skim or Skim(gap)
            self.skim.gap = gap

    def stop_skimming(self) -> None:
        """Brings the advice up to date."""
        if self.skim:
            self.skim = None
            self._advise()

    def _identify(self, sample: Sample, gpu: Gpu) -> GpuTrack:
        """Another card may take an index, as after a restart without a GPU that was lost. It starts afresh."""
        index, track = gpu.device.index, self._tracks.get(gpu.device.index)
        if track and any(a and b and a != b for a, b in zip(_identity(track.gpu), _identity(gpu))):
            self.replaced_at_s[index], self._census, track = sample.time_s, None, None
        track = self._tracks[index] = track or GpuTrack(
            sample.host, gpu, sample.time_s, not self.origin.interval_unknown
        )
        card, own_price = self.catalog.match(gpu.device), self.origin.usd_per_hour
        track.identify(card, Price(own_price) if own_price else card and self.catalog.price(card))
        return track

    def _take_census(self, sample: Sample) -> bool:
        """Whether a GPU's only job came or went."""
        census = sample.processes, sample.usage, sample.placements
        if census == self._census and self.time_s - self._census_s < CENSUS_EVERY_S + AT_EASE_LATER_S * self.at_ease:
            return False
        self._census, self._census_s = census, self.time_s
        if self.origin.attached_pid is not None:
            self.attached |= sample.jobs_of(self.origin.attached_pid)
        probed = {job.id for job in self.jobs.values() if job.steps}
        self._add_jobs(*census)
        return self._assign_tenants() or not probed.issubset(self.jobs)

    def _add_probes(self, sample: Sample) -> bool:
        """Whether one has news that cannot wait."""
        job_of, urgent = {process.pid: process.job for process in sample.processes}, False
        for probe in sample.probes:
            if job := self.jobs.get(job_of.get(probe.facts.pid, "")):
                job.steps = job.steps or StepLog()
                urgent |= job.steps.add(self.time_s, probe)
        return urgent

    def _add_servers(self, sample: Sample) -> bool:
        """Whether one went stale or came back. One that another job takes over starts afresh."""
        from gputop.advisor.serving.log import ServerLog

        before, self.servers, urgent = self.servers, {}, False
        for running in self.jobs.values():
            running.server = None
        for track in self._tracks.values():
            track.server = None
        for server in sample.servers:
            log, job = before.get(server.facts.url), self.jobs.get(server.facts.job or "")
            if log is None or (job and log.job_id not in (None, job.id)):
                log = ServerLog(server.facts, self.time_s)
            self.servers[server.facts.url] = log
            urgent |= log.add(self.time_s, server)
            if job:
                job.server = log
                for track in self.tracks_of(job) if self.has_own_gpus(job) else ():
                    track.server = log
        return urgent

    def _add_jobs(
        self, processes: tuple[Process, ...], usage: tuple[Usage, ...], placements: tuple[Placement, ...]
    ) -> None:
        job_of = {process.pid: process.job for process in processes}
        parts: dict[str, tuple[list[Process], list[Usage], list[Placement]]] = defaultdict(lambda: ([], [], []))
        for process, its_usage in zip(processes, usage):
            parts[process.job][0].append(process)
            parts[process.job][1].append(its_usage)
        for placed in placements:
            if placed.pid in job_of:
                parts[job_of[placed.pid]][2].append(placed)
        for job_id in [job_id for job_id in self.jobs if job_id not in parts]:
            job = self.ended_jobs[job_id] = self.jobs.pop(job_id)
            job.ended_s, job.placements = self.time_s, []
            while len(self.ended_jobs) > self.ended_jobs_kept:
                self.jobs_dropped += self.shows(self.ended_jobs.pop(next(iter(self.ended_jobs))))
        for job_id, part in parts.items():
            if job_id not in self.jobs:
                returned = self.ended_jobs.pop(job_id, None)
                self.jobs[job_id] = returned or Job(job_id, self.host.name, self.time_s)
            self.jobs[job_id].update(self.time_s, *part)
        self._has_slurm_jobs = self._has_slurm_jobs or any(process.slurm_job for process in processes)
        self.users_seen.update(user for user in self.users if any(process.user == user for process in processes))

    def _assign_tenants(self) -> bool:
        present: dict[int, dict[str, bool]] = defaultdict(dict)  # by GPU and job: whether it may be busy
        drawing = set()
        for job in self.jobs.values():
            lately_busy = job.busy_at_s is not None and self.time_s - job.busy_at_s < BYSTANDER_S
            for placed in job.placements:
                if placed.only_draws:
                    drawing.add(placed.gpu)
                else:
                    present[placed.gpu][job.id] = lately_busy or (
                        placed.attribution != "driver" and placed.util_pct is None
                    )
        changed = False
        for index, track in self._tracks.items():
            jobs = present[index]
            tenants = frozenset(job_id for job_id, busy in jobs.items() if busy) or (track.tenants & set(jobs))
            tenants = tenants or frozenset(jobs)
            started = [self.jobs[job_id].root.started_s for job_id in tenants]
            changed |= track.set_tenants(tenants, self.time_s, max(filter(None, started), default=None))
            track.only_graphics = index in drawing and not tenants
            if self.users:  # jobs that share a GPU take equal parts of it
                shown = sum(self.shows(self.jobs[job_id]) for job_id in tenants)
                track.set_shown_share(self.time_s, shown / (len(tenants) or 1))
        return changed

    def _is_advice_due(self) -> bool:
        return self.time_s >= self._advice_due_s + AT_EASE_LATER_S * self.at_ease

    def _next_advice_s(self) -> float:
        early_s, often_s = ADVISE_AT_FIRST
        every_s = often_s if self.duration_s < early_s else ADVISE_EVERY_S
        return self.began_s + ((self.duration_s + 0.25) // every_s + 1) * every_s - 0.25  # allow for jitter

    def _judge(self, observations: Sequence[Observation]) -> list[tuple[Observation, Mapping[str, Advice]]]:
        return [(seen, advise(seen)) for seen in observations]

    def _advise(self) -> None:
        self._advice_due_s = self._next_advice_s()
        for track in self._tracks.values():
            track.host = self.host  # whose offset from UTC may have changed
            track.update_phase(self.time_s)
        observations = self._observe()
        for seen in observations:
            if seen.job and seen.tracks and seen.settled:
                seen.job.settled = True
            for track in seen.tracks:
                track.was_settled = track.was_settled or seen.settled
                track.activity.waiting_ceiling_w = waiting_ceiling_w(track, seen.ranks)
        self.observations = [seen for seen in observations if seen.in_use and seen.tracks]
        self.findings.update(self.time_s, self._judge(observations), self.jobs)

    def _observe(self) -> list[Observation]:
        """One for each job that has GPUs to itself, one for each other GPU, and one for each other probe or server."""
        on_host = self.tracks
        groups: dict[str | int, list[GpuTrack]] = defaultdict(list)
        for track in on_host:
            groups[next(iter(track.tenants)) if len(track.tenants) == 1 else track.index].append(track)
        on_gpu: dict[int, dict[str, Job]] = defaultdict(dict)
        for job in self.jobs.values():
            for placed in job.placements:
                on_gpu[placed.gpu][job.id] = job
        named = {job.id for job in self.jobs.values() if job.root.command and not self.origin.log_format}
        unnamed = [track for track in on_host if len(track.tenants) <= 1 and named.isdisjoint(track.tenants)]
        unplaced = next((s.name for s in self.servers.values() if s.facts.is_local and not s.facts.job), None)
        around = Surroundings(self.host, on_host, list(self._loads), list(self.ended_jobs.values()), unplaced)
        wanted = {job.id for job in self.shown_jobs()} if self.users or self.origin.attached_pid else None
        observations, context = [], (around, self.origin, self.config, self.catalog)
        for key, tracks in groups.items():
            others = {job_id: job for track in tracks for job_id, job in on_gpu[track.index].items()}
            if wanted is None or (key in wanted if isinstance(key, str) else not wanted.isdisjoint(others)):
                owner, first = others.pop(str(key), None), tracks[0]
                ranks = lookalikes(first, unnamed) if len(tracks) == 1 and first in unnamed else tracks
                in_use = bool(first.tenants) or first.gpu.status == "lost" or self._has_unseen_job(first)
                served = owner.server if owner else None
                observations.append(
                    Observation(self.time_s, tracks, ranks, in_use, owner, [*others.values()], *context, served)
                )
        alone: list[tuple[Job | None, ServerLog | None]] = [
            *((job, job.server) for job in self.shown_jobs() if (job.steps or job.server) and job.id not in groups),
            *((None, log) for log in self.servers.values() if log.facts.job not in self.jobs),
        ]
        return observations + [Observation(self.time_s, [], [], True, job, [], *context, log) for job, log in alone]

    def _has_unseen_job(self, track: GpuTrack) -> bool:
        """Logs list no processes, and neither do some drivers in a container."""
        used_bytes = track.last_reading.memory_used_bytes
        empty = used_bytes is not None and used_bytes < EMPTY_BYTES
        return track.phase.name != "idle" and not track.only_graphics and not empty
