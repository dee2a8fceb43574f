"""A session: one host's samples, added in order, with the rules run on them. Screens and reports read only this."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.evidence import EVIDENCE_KINDS
from gputop.advisor.findings import Findings
from gputop.advisor.observation import LEAST_STEPS, Observation, joint_phase
from gputop.advisor.rules import advise
from gputop.advisor.session.job import Job
from gputop.advisor.session.observations import observe, tracks_without_known_command
from gputop.advisor.session.phases import PhaseName
from gputop.advisor.session.ranks import COMPARE_EVERY_READINGS, compare_loads, waiting_ceiling_w
from gputop.advisor.session.skim import CHECK_EVERY_SAMPLES, Skim, gap_for
from gputop.advisor.session.state import EVENTS_KEPT, HostState
from gputop.advisor.session.track import GpuTrack
from gputop.catalog import Catalog, Price
from gputop.config import Config
from gputop.samples import EVIDENCE_FIELDS, Device, Event, Gpu, Origin, Placement, Process, Sample, Usage
from gputop.units import count, watts

ADVISE_EVERY_S = 5
EARLY_S, ADVISE_EARLY_EVERY_S = 30, 2  # the rules run more often at first, because the user is waiting
JITTER_S = 0.25  # a sample that comes this much before the rules are due still runs them
IDLE_DELAY_S = 10  # while nothing happens, a recorder updates jobs and runs the rules this much later
BYSTANDER_S = 60  # a job that has not used the GPU for this long, beside one that has, does not share its figures
UPDATE_JOBS_EVERY_S = 2.5  # even if nothing changed: a job's timers must advance
ENDED_JOBS_KEPT = 200


class _JobRecords(NamedTuple):
    """The records in one sample that belong to one job."""

    processes: list[Process]
    usage: list[Usage]
    placements: list[Placement]


def _impossible_power_note(track: GpuTrack) -> str:
    """Return the sentences that say why some or all of a GPU's power and energy are unknown."""
    why = f"with a limit of {watts(track.power_limit_w)}" if track.power_limit_w else "for a laptop GPU"
    if track.power_w.value is None:
        effect = "Its power and energy are unknown."
    else:
        effect = "Such readings are left out of its power and energy."
    return f"GPU {track.index} reports {watts(track.impossible_power_w)}, which is impossible {why}. {effect}"


class Session(HostState):
    """A host's state, kept up to date by `add`, and the findings of the rules about it."""

    def __init__(self, origin: Origin, config: Config, catalog: Catalog, users: Collection[str] = ()) -> None:
        """Start an empty session. `origin` says where its samples come from, and `users` is the -u filter."""
        super().__init__(origin, config, catalog, users)
        self.ended_jobs_kept = ENDED_JOBS_KEPT
        self.jobs_dropped = self.events_dropped = 0  # the oldest, to keep memory bounded. Only shown jobs count
        self.replaced_at_s: dict[int, float] = {}  # by GPU index: when another card took that index
        self.findings = Findings()
        self.observations: list[Observation] = []  # of the GPUs in use, at the last run of the rules
        self.skim: Skim | None = None  # set while a long recording is read with fewer runs of the rules
        self.is_idle = False  # set by a recorder while nothing happens
        self._last_process_lists: object = None
        self._jobs_updated_s = 0.0
        self._advice_due_s = 0.0
        self._samples_when_compared = 0  # when the GPUs' loads were last compared, to find those of one job

    @property
    def dropped_notes(self) -> list[str]:
        """Sentences on what the session left out: what no longer fits its lists, and impossible readings."""
        dropped = {"ended job": self.jobs_dropped, "event": self.events_dropped, "past finding": self.findings.dropped}
        counts = ", ".join(count(number, noun) for noun, number in dropped.items() if number)
        notes = [f"The session is too long to list everything. Left out of its lists: {counts}."] if counts else []
        return notes + [_impossible_power_note(track) for track in self.tracks if track.impossible_power_w]

    @property
    def stopped_job_ids(self) -> set[str]:
        """The ids of the jobs that have hung, or that may have. Their stacks are worth reading."""
        return {finding.job for finding in self.findings.of_rule("hang") if finding.job}

    def phase_of(self, job: Job) -> PhaseName:
        """Return the pattern of the load on the job's GPUs, such as "steady", or "idle" if it is all other jobs'.

        A job on no GPU whose steps are timed by gputop's probe is "warming" at first, and then "steady".
        """
        tracks = self.tracks_of(job)
        if not tracks and job.steps:
            return "steady" if (job.steps.most("timed_steps") or 0) >= LEAST_STEPS else "warming"
        load_is_from_others = bool(tracks) and all(track.tenants and job.id not in track.tenants for track in tracks)
        if load_is_from_others and job.busy_at_s is None:
            return "idle"
        return joint_phase(tracks)

    def add(self, sample: Sample) -> None:
        """Add the next sample, and run the rules if they are due or something urgent happened."""
        if self.skim and self.skim.ends_idle_spell(sample):
            self._advise()  # on the spell's last reading, so that its whole length is reported
            self.skim.forget_ended_spells(sample)
        self._add_host(sample)
        is_urgent = self._add_gpus(sample)
        if sample.host.status != "ok":  # a host that does not answer says nothing about its jobs
            if is_urgent:
                for track in self._tracks.values():
                    track.update_phase(self.time_s)
            return
        for event in sample.events:
            is_urgent |= self._add_event(event)
        if sample.processes or self.jobs:
            is_urgent |= self._add_processes(sample)
        for kind in EVIDENCE_KINDS:
            is_urgent |= kind.fold(self, sample)  # adds the reports from inside jobs, or the metrics of servers
        if is_urgent or self._should_run_rules():
            self._advise()

    def add_all(self, samples: Sequence[Sample]) -> None:
        """Add several samples of a long recording, in bulk where that is possible.

        It is if they hold only readings of the same GPUs, and no jobs or events. All but the last then go straight to
        each GPU's history, so the rules can run only at the last.
        """
        earlier_columns = dict(zip(Sample._fields, (column[:-1] for column in zip(*samples))))
        times, gpus_by_sample = earlier_columns["time_s"], earlier_columns["gpus"]
        gpus_by_track = list(zip(*gpus_by_sample))
        only_readings = not self.jobs and not any(
            any(earlier_columns[field]) for field in ("processes", "events", *EVIDENCE_FIELDS)
        )
        same_gpu_count = set(map(len, gpus_by_sample)) == {len(self._tracks)}
        ends_idle_spell = self.skim is not None and any(map(self.skim.ends_idle_spell, samples))
        if (
            only_readings
            and same_gpu_count
            and not ends_idle_spell
            and all(map(_all_match_track, gpus_by_track, self.tracks))
        ):
            for track, gpus in zip(self.tracks, gpus_by_track):
                track.add_all(times, gpus)
            self.samples += len(times)
            samples = samples[-1:]
        for sample in samples:
            self.add(sample)

    def skim_if_long(self, done_share: float) -> None:
        """Start skimming, which runs the rules less often, if the recording is too long to run them as usual.

        `done_share` is the part of it that has been added so far, from which its whole length is estimated.
        """
        if not done_share:
            return
        total_rule_runs = min(self.samples, self.duration_s / ADVISE_EVERY_S) / done_share
        if samples_between_runs := gap_for(self.samples / done_share, len(self._tracks), total_rule_runs):
            self.skim = self.skim or Skim(samples_between_runs)
            self.skim.gap = samples_between_runs

    def stop_skimming(self) -> None:
        """Stop skipping runs of the rules, as is done for a long recording, and run them to update the advice."""
        if self.skim:
            self.skim = None
            self._advise()

    def _add_host(self, sample: Sample) -> None:
        """Advance the clock and store the host's figures.

        If the host answers again after an outage, its GPUs are told not to count that time as watched or idle.
        """
        if not self.samples:
            self.began_s = sample.time_s
        self.samples += 1
        self.time_s = sample.time_s
        if self.host.status != "ok" and sample.host.status == "ok":
            for track in self._tracks.values():
                track.resume(sample.time_s)
        self.host, self.load = sample.host, sample.load
        self.recent_loads.append(sample.load)

    def _add_gpus(self, sample: Sample) -> bool:
        """Add each GPU's reading to its track. Return whether a GPU's status or recovery action changed."""
        changed, time_s = False, sample.time_s
        for gpu in sample.gpus:
            track = self._tracks.get(gpu.device.index)
            # Devices are nearly always the same object, and `is` costs far less than `!=`.
            if track is None or (track.gpu.device is not gpu.device and track.gpu.device != gpu.device):
                track = self._track_for(gpu)
            changed |= gpu.status != track.gpu.status or gpu.health.recovery_action != track.gpu.health.recovery_action
            track.add(time_s, gpu)
        return changed

    def _track_for(self, gpu: Gpu) -> GpuTrack:
        """Return the track for a new or changed device, with its catalog entry and price looked up.

        Another card may take over an index, as after a restart without a GPU that was lost. It gets a new track.
        """
        index = gpu.device.index
        track = self._tracks.get(index)
        if track and _is_other_card(track.gpu.device, gpu.device):
            self.replaced_at_s[index] = self.time_s
            self._last_process_lists = None  # so that the new track is given its jobs
            track = None
        if track is None:
            track = self._tracks[index] = GpuTrack(self.host, gpu, self.time_s, not self.origin.interval_unknown)
        card = self.catalog.match(gpu.device)
        if self.origin.usd_per_hour:
            track.identify(card, Price(self.origin.usd_per_hour))
        else:
            track.identify(card, self.catalog.price(card) if card else None)
        return track

    def _add_event(self, event: Event) -> bool:
        """Store an event. Return whether it is an Xid error on a known GPU."""
        if len(self.events) == EVENTS_KEPT:
            self.events_dropped += 1
        self.events.append((self.time_s, event))
        if event.kind == "xid" and event.gpu in self._tracks:
            self._tracks[event.gpu].hardware.add_xid(self.time_s, event.code)
            return True
        return False

    def _add_processes(self, sample: Sample) -> bool:
        """Update the jobs from the sample's processes, unless those are unchanged and the last update is recent.

        Return whether the rules should run at once: a GPU's only job came or went, or a job with timed steps ended.
        """
        process_lists = sample.processes, sample.usage, sample.placements
        is_recent = self.time_s - self._jobs_updated_s < UPDATE_JOBS_EVERY_S + self._delay_s
        if is_recent and process_lists == self._last_process_lists:
            return False
        self._last_process_lists, self._jobs_updated_s = process_lists, self.time_s
        if self.origin.attached_pid is not None:
            self.attached |= sample.jobs_of(self.origin.attached_pid)
        timed_job_ids = {job.id for job in self.jobs.values() if job.steps}
        self._update_jobs(_records_by_job(sample))
        self._has_slurm_jobs = self._has_slurm_jobs or any(process.slurm_job for process in sample.processes)
        if self.users:
            self.users_seen |= set(self.users) & {process.user for process in sample.processes}
        return self._assign_tenants() or not timed_job_ids.issubset(self.jobs)

    def _update_jobs(self, records_by_job: Mapping[str, _JobRecords]) -> None:
        """End the jobs that have no records any more, and start or update the others."""
        for job_id in [job_id for job_id in self.jobs if job_id not in records_by_job]:
            self._end_job(job_id)
        for job_id, records in records_by_job.items():
            if job_id not in self.jobs:
                returned_job = self.ended_jobs.pop(job_id, None)
                self.jobs[job_id] = returned_job or Job(job_id, self.host.name, self.time_s)
            self.jobs[job_id].update(self.time_s, *records)

    def _end_job(self, job_id: str) -> None:
        """Move a job to `ended_jobs`, and forget the oldest of those if there are too many."""
        job = self.ended_jobs[job_id] = self.jobs.pop(job_id)
        job.ended_s, job.placements = self.time_s, []
        while len(self.ended_jobs) > self.ended_jobs_kept:
            oldest = self.ended_jobs.pop(next(iter(self.ended_jobs)))
            if self.shows(oldest):
                self.jobs_dropped += 1

    def _assign_tenants(self) -> bool:
        """Tell each GPU its tenants: the compute jobs that its readings are attributed to.

        A job may be the cause of the load if it was busy lately, or if its own utilization cannot be measured. Return
        whether a GPU's only job came or went.
        """
        may_be_busy: dict[int, dict[str, bool]] = defaultdict(dict)  # by GPU index, and then by compute job
        gpus_with_graphics = set()
        for job in self.jobs.values():
            lately_busy = job.busy_at_s is not None and self.time_s - job.busy_at_s < BYSTANDER_S
            for placed in job.placements:
                if placed.only_draws:
                    gpus_with_graphics.add(placed.gpu)
                else:
                    is_unmeasured = placed.attribution != "driver" and placed.util_pct is None
                    may_be_busy[placed.gpu][job.id] = lately_busy or is_unmeasured
        changed = False
        for index, track in self._tracks.items():
            changed |= self._set_tenants(track, may_be_busy[index])
            track.only_graphics = index in gpus_with_graphics and not track.tenants
        return changed

    def _set_tenants(self, track: GpuTrack, may_be_busy: Mapping[str, bool]) -> bool:
        """Attribute a GPU's readings to the jobs that may be busy on it. Return whether its only job came or went.

        `may_be_busy` has the id of every compute job on the GPU. If none may be busy, the readings stay with those of
        the previous jobs (`track.tenants`) that are still there, or else go to all.
        """
        busy_job_ids = frozenset(job_id for job_id, is_busy in may_be_busy.items() if is_busy)
        tenants = busy_job_ids or track.tenants.intersection(may_be_busy) or frozenset(may_be_busy)
        if self.users:  # with -u, record those users' part of the GPU. Jobs that share it take equal parts
            shown_count = sum(self.shows(self.jobs[job_id]) for job_id in tenants)
            track.set_shown_share(self.time_s, shown_count / (len(tenants) or 1))
        start_times = [self.jobs[job_id].root.started_s for job_id in tenants]
        return track.set_tenants(tenants, self.time_s, max(filter(None, start_times), default=None))

    @property
    def _delay_s(self) -> float:
        """How much later than usual jobs are updated and rules are run, to save CPU while nothing happens."""
        return IDLE_DELAY_S if self.is_idle else 0

    def _should_run_rules(self) -> bool:
        """Return whether a routine run of the rules is due. For a long recording, `skim` spaces them further out."""
        if self.skim is None:
            return self.time_s >= self._advice_due_s + self._delay_s
        return self.samples % CHECK_EVERY_SAMPLES == 0 and self.skim.should_run(
            self.samples, self.tracks, self.findings.undecided
        )

    def _next_advice_s(self) -> float:
        """Return when the rules are next due: at the next multiple of their interval since the session began."""
        every_s = ADVISE_EARLY_EVERY_S if self.duration_s < EARLY_S else ADVISE_EVERY_S
        return self.began_s + ((self.duration_s + JITTER_S) // every_s + 1) * every_s - JITTER_S

    def _judge(self, observations: Sequence[Observation]) -> list[tuple[Observation, Mapping[str, Advice]]]:
        """Return each observation with the rules' advice on it, by rule id."""
        return [(observation, advise(observation)) for observation in observations]

    def _advise(self) -> None:
        """Update each GPU's phase, run the rules, and update the findings."""
        self._advice_due_s = self._next_advice_s()
        for track in self._tracks.values():
            track.host = self.host  # whose offset from UTC may have changed
            track.update_phase(self.time_s)
        if self.samples >= self._samples_when_compared + COMPARE_EVERY_READINGS:
            self._samples_when_compared = self.samples
            compare_loads(tracks_without_known_command(self))
        observations = observe(self)
        for observation in observations:
            _remember_observation(observation)
        self.observations = [observation for observation in observations if observation.in_use and observation.tracks]
        self.findings.update(self.time_s, self._judge(observations), self.jobs)
        if self.skim:
            open_findings = self.findings.of_rule("idle-holder")
            idle_gpus = {gpu for finding in open_findings for gpu in finding.gpus}
            self.skim.watch_idle_spells(track for track in self.tracks if track.index in idle_gpus)


def _remember_observation(observation: Observation) -> None:
    """Store on the job and its GPUs what is needed after this run of the rules.

    That is whether the load was ever stable for long enough to be judged, and the power below which each GPU is taken
    to be only waiting for other ranks.
    """
    if observation.job and observation.tracks and observation.settled:
        observation.job.settled = True
    for track in observation.tracks:
        track.was_settled = track.was_settled or observation.settled
        track.activity.waiting_ceiling_w = waiting_ceiling_w(track, observation.ranks)


def _records_by_job(sample: Sample) -> dict[str, _JobRecords]:
    """Group a sample's processes, usage and placements by the id of their job."""
    records_by_job: dict[str, _JobRecords] = defaultdict(lambda: _JobRecords([], [], []))
    for process, usage in zip(sample.processes, sample.usage):
        records_by_job[process.job].processes.append(process)
        records_by_job[process.job].usage.append(usage)
    job_id_by_pid = {process.pid: process.job for process in sample.processes}
    for placed in sample.placements:
        if placed.pid in job_id_by_pid:
            records_by_job[job_id_by_pid[placed.pid]].placements.append(placed)
    return records_by_job


def _is_other_card(before: Device, after: Device) -> bool:
    """Return whether the UUIDs or the names differ. One that is unknown on either side does not count."""
    return any(old and new and old != new for old, new in ((before.uuid, after.uuid), (before.name, after.name)))


def _all_match_track(gpus: Sequence[Gpu], track: GpuTrack) -> bool:
    """Return whether each of `gpus` has the device and the status that the track has now."""
    devices, _, _, statuses, _ = zip(*gpus)
    return devices.count(track.gpu.device) == statuses.count(track.gpu.status) == len(gpus)
