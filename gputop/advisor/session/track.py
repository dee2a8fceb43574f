"""One GPU through a session: its history, exact totals and phases."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from operator import add, attrgetter, mul, sub
from typing import TYPE_CHECKING, Any, NamedTuple

from gputop.advisor.session.activity import IDLE_PCT, Activity, Pause
from gputop.advisor.session.busy import BusyStretches
from gputop.advisor.session.growth import MIN_GROWTH_BYTES, Fall, Growth, memory_growth
from gputop.advisor.session.hardware import HardwareLog, is_limit_lowered
from gputop.advisor.session.history import READINGS_KEPT, History, Mean, mean
from gputop.advisor.session.phases import STABLE, WINDOWS, Phase, PhaseChanges, PhaseName, detect_phase
from gputop.catalog import Card, Price
from gputop.plausible import MAX_POWER_OVER_LIMIT, highest_power_limit_w
from gputop.samples import Gpu, Host, Reading
from gputop.units import GIB, MIB

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog

EMPTY_BYTES = 100 * MIB  # less than any CUDA context takes
WARM_UP_S = 120  # for this long after a load begins, an unstable load is called warming
RECENT_S = 10
ALLOCATING_SHARE, ALLOCATING_BYTES = 0.05, 64 * MIB  # memory that recently grew by both is still being allocated
HICCUP_S, HICCUP_INTERVALS = 7, 1.5  # a stable phase ends only when another has been detected for the longer of these
SHORT_PHASE_S = 120  # a stable phase that was shorter is merged into the stable phase that follows it
DESKTOP_IDLE_PCT = 15  # a GPU that only draws a desktop
BREAK_INTERVALS, BREAK_MIN_S = 10, 60  # a hole in the readings that is longer than both separates two runs
FREED_SHARE = 0.15  # where no process is listed, memory that falls below this share of what it was shows a job's end
FALLS_KEPT, EARLIER_PAUSES_KEPT, VIDEO_SPANS_KEPT = 8, 2000, 500


class _ShownShare(NamedTuple):
    """From this time on, the users that -u names had this share of a GPU."""

    from_s: float
    share: float


class GpuTrack:
    """Everything that a session knows about one GPU."""

    def __init__(self, host: Host, gpu: Gpu, time_s: float, is_timed: bool = True) -> None:
        """Start at `time_s`. If not `is_timed`, the time between readings is unknown, so power gives no energy."""
        self.host, self.gpu, self.is_timed = host, gpu, is_timed
        self.busy = BusyStretches()
        self.card: Card | None = None
        self.price: Price | None = None
        self.power_limit_w: float | None = None  # the driver's power limit, or else the catalog's
        self.default_limit_w: float | None = None
        self.impossible_power_w: float | None = None  # the latest reading that was too far above the limit to be true
        self._max_power_w = float("inf")
        self.history, self.activity, self.hardware = History(), Activity(), HardwareLog()
        self.last_reading, self.read_at_s = Reading(), time_s

        # Totals for the whole session.
        self.samples = 0
        self.util_pct, self.power_w = Mean(), Mean()
        self.memory_used_bytes_max: int | None = None
        self.energy_j: float | None = None
        self.energy_estimated = False  # some of it is power times time, because the driver has no energy counter
        self.watched_s = 0.0
        self.shown_s = self.shown_energy_j = 0.0  # with -u: those users' parts of `watched_s` and `energy_j`
        self.shown_shares: deque[_ShownShare] = deque(maxlen=READINGS_KEPT)
        self.was_settled = False  # a load was once stable for long enough to be judged
        self.phase_changes = PhaseChanges()
        self.phase_changes.add(time_s, "unknown")
        self.seconds_in: dict[PhaseName, float] = defaultdict(float)
        self.video_spans: deque[tuple[float, float]] = deque(maxlen=VIDEO_SPANS_KEPT)  # in which it coded video
        self._earlier_pauses: deque[Pause] = deque(maxlen=EARLIER_PAUSES_KEPT)

        # The present run, which began when another job took the GPU or after a break in the readings.
        self.since_s = time_s
        self.tenants: frozenset[str] = frozenset()  # the ids of the jobs that the GPU's figures belong to
        self.only_graphics = False
        self.in_step_with: set[int] = set()  # the GPUs whose load was seen to rise and fall with this one's
        self.server: ServerLog | None = None  # if one has this GPU to itself
        self.phase = Phase("unknown")
        self.memory_peak_bytes: int | None = None
        self.growth: Growth | None = None
        self.grew_at_s: float | None = None
        self._falls: deque[Fall] = deque(maxlen=FALLS_KEPT)
        self._load_began_s: float | None = None
        self._other_phase_since_s: float | None = None  # since when a phase other than the stable one is detected
        self._resumed_s: float | None = None

    @property
    def index(self) -> int:
        return self.gpu.device.index

    @property
    def label(self) -> str:
        """A short name of the GPU's model, for display."""
        return self.card.label if self.card else (self.gpu.device.name or "unknown GPU").removeprefix("NVIDIA ")

    @property
    def capacity_bytes(self) -> float | None:
        """The memory that jobs can use: the total, less what the driver reserves."""
        used, free = self.last_reading.memory_used_bytes, self.last_reading.memory_free_bytes
        return used + free if used is not None and free is not None else self.gpu.device.memory_total_bytes

    @property
    def codes_video(self) -> bool:
        """Whether the video encoder or decoder is busy. Utilization does not count their work."""
        return self._video_pct > IDLE_PCT

    @property
    def _video_pct(self) -> float:
        return max(self.gpu.health.encoder_pct or 0, self.gpu.health.decoder_pct or 0)

    @property
    def pauses(self) -> Sequence[Pause]:
        """The finished pauses of every job that this GPU has had, oldest first."""
        return [*self._earlier_pauses, *self.activity.pauses]

    @property
    def working_since_s(self) -> float:
        """When the GPU's present load began, but no earlier than the last change of job or break in the readings."""
        return max(self.since_s, self._load_began_s or 0)

    @property
    def phase_began_s(self) -> float:
        return self.phase_changes[-1].began_s

    def identify(self, card: Card | None, price: Price | None) -> None:
        """Set the GPU's catalog entry and its price."""
        self.card, self.price = card, price
        self._update_power_limits()

    def _update_power_limits(self) -> None:
        """Take the present and the default power limit from the driver, or else from the catalog."""
        tdp_w = self.card.tdp_w if self.card else None
        self.power_limit_w = self.gpu.health.power_limit_w or tdp_w
        self.default_limit_w = self.gpu.device.default_power_limit_w or tdp_w
        highest_limit_w = highest_power_limit_w(self.gpu.device.name, self.power_limit_w, self.default_limit_w)
        self._max_power_w = MAX_POWER_OVER_LIMIT * highest_limit_w
        self.hardware.limit_lowered = is_limit_lowered(self.gpu.health, self.default_limit_w)
        self.hardware.set_ratings(self.gpu.device, self.card.boost_mhz if self.card else None, self.power_limit_w)

    def add(self, time_s: float, gpu: Gpu) -> None:
        """Add the GPU's next reading to the history and the totals. This runs for each row of a log, so it is lean.

        After a long break in the readings, what follows is treated as a new job's run.
        """
        previous, self.gpu, reading = self.gpu, gpu, gpu.reading
        if gpu.health is not previous.health or gpu.device is not previous.device:
            self._update_power_limits()
        if reading is None:
            return
        if (reading.power_w or 0) > self._max_power_w:  # the energy counter comes from the same faulty sensor
            self.impossible_power_w, reading = reading.power_w, reading._replace(power_w=None, energy_j=None)
            self.gpu = gpu._replace(reading=reading)
        previous_read_s, interval_s = self.read_at_s, time_s - self.read_at_s
        if interval_s > BREAK_MIN_S and self.samples > 1 and interval_s > BREAK_INTERVALS * self.history.interval_s:
            self._start_new_run(time_s, memory_bytes=None)
            interval_s = 0
        elif self.samples:
            self._add_time_and_energy(interval_s, reading, was_watched=time_s != self._resumed_s)
        used_bytes, used_before_bytes = reading.memory_used_bytes, self.last_reading.memory_used_bytes
        if used_bytes is not None and (used_bytes != used_before_bytes or self.memory_peak_bytes is None):
            self._check_for_freed_memory(time_s, used_before_bytes, used_bytes)
            self._update_memory_peaks(used_bytes)
        self.last_reading, self.read_at_s = reading, time_s
        self.samples += 1
        util_pct, activity = reading.mean_util_pct, self.activity
        self.history.add(time_s, reading)
        self.power_w.add(reading.power_w)
        if util_pct is not None:
            self.util_pct.add(util_pct)
            busy_pct = util_pct
            if (gpu.health.encoder_pct or gpu.health.decoder_pct) and self.codes_video:
                busy_pct = max(util_pct, self._video_pct)
                self._add_video_span(previous_read_s, time_s)
            activity.add(time_s, interval_s, busy_pct, reading, self.power_limit_w)
            self.busy.add(time_s, util_pct, reading.power_w)
        self.hardware.add(time_s, gpu.health, reading, util_pct if activity.state == "working" else None)

    def _add_video_span(self, start_s: float, end_s: float) -> None:
        """Record that the GPU coded video in this period, and join it to the last one if they touch."""
        if self.video_spans and self.video_spans[-1][1] == start_s:
            start_s = self.video_spans.pop()[0]
        self.video_spans.append((start_s, end_s))

    def _add_time_and_energy(self, interval_s: float, reading: Reading, was_watched: bool) -> None:
        """Add the interval that ends with `reading` to the totals, and to the part of the users that -u names.

        `was_watched` is False if the host did not answer during it. It then adds no time, but the driver's energy
        counter ran on, and is added. Without that counter, energy is estimated from power.
        """
        watched_before_s, energy_before_j = self.watched_s, self.energy_j or 0
        power_w, last_power_w = reading.power_w, self.last_reading.power_w
        if reading.energy_j is not None:
            self.energy_j = energy_before_j + reading.energy_j
        if was_watched:
            self.watched_s += interval_s
            self.seconds_in[self.phase.name] += interval_s
            if reading.energy_j is None and self.is_timed and power_w is not None and last_power_w is not None:
                self.energy_j = energy_before_j + (power_w + last_power_w) / 2 * interval_s
                self.energy_estimated = True
        if self.shown_shares:
            share = self.shown_shares[-1].share
            self.shown_s += share * (self.watched_s - watched_before_s)
            self.shown_energy_j += share * ((self.energy_j or 0) - energy_before_j)

    def set_shown_share(self, time_s: float, share: float) -> None:
        """Record how much of this GPU belongs to the users that -u names, from now on."""
        if share != self.shown_share_at(time_s):
            self.shown_shares.append(_ShownShare(time_s, share))

    def shown_share_at(self, time_s: float) -> float:
        """Return how much of this GPU belonged, at that time, to the users that -u names."""
        earlier_changes = bisect_right(self.shown_shares, time_s, key=attrgetter("from_s"))
        return self.shown_shares[earlier_changes - 1].share if earlier_changes else 0

    def resume(self, time_s: float) -> None:
        """Carry on after the host did not answer. That time counts neither as watched nor as idle."""
        silent_s = time_s - self.read_at_s
        if silent_s > max(BREAK_MIN_S, BREAK_INTERVALS * self.history.interval_s):
            self._start_new_run(time_s, memory_bytes=None)
        self.activity.skip_time(silent_s)
        self.read_at_s = self._resumed_s = time_s

    def add_all(self, times: Sequence[float], gpus: Sequence[Gpu]) -> None:
        """Do what `add` does for each reading, but in bulk if they are a log's ordinary rows, which is twice as fast.

        Such rows have real times, no missing reading, no long break, and no change in the GPU's health.
        """
        _, readings, healths, _, _ = zip(*gpus)
        intervals_s = list(map(sub, times, (self.read_at_s, *times)))
        is_unbroken = self.gpu.reading is not None and all(readings) and max(intervals_s) <= BREAK_MIN_S
        if is_unbroken and self.is_timed and healths.count(self.gpu.health) == len(times) and not self.codes_video:
            columns = dict(zip(Reading._fields, zip(self.last_reading, *readings)))
            if _can_add_in_bulk(columns) and max(filter(None, columns["power_w"]), default=0) <= self._max_power_w:
                self._add_in_bulk(times, intervals_s, readings, columns)
                self.gpu = gpus[-1]
                return
        for time_s, gpu in zip(times, gpus):
            self.add(time_s, gpu)

    def _add_in_bulk(
        self,
        times: Sequence[float],
        intervals_s: Sequence[float],
        readings: Sequence[Reading],
        columns: Mapping[str, Sequence[Any]],
    ) -> None:
        """Do what `add` does for each of the `readings`, column by column.

        `columns` has the values of each field of `Reading`, beginning with the reading that came before these.
        """
        utils_pct, powers_w, used_bytes = columns["util_pct"][1:], columns["power_w"], columns["memory_used_bytes"]
        if used_bytes.count(used_bytes[0]) < len(used_bytes):
            for time_s, before_bytes, after_bytes in zip(times, used_bytes, used_bytes[1:]):
                self._check_for_freed_memory(time_s, before_bytes, after_bytes)
            self._update_memory_peaks(max(used_bytes))
        if powers_w[0] is not None:
            self.power_w.extend(powers_w[1:])
            trapezoids_j = sum(map(mul, map(add, powers_w, powers_w[1:]), intervals_s)) / 2
            self.energy_j, self.energy_estimated = (self.energy_j or 0) + trapezoids_j, True
        self.util_pct.extend(utils_pct)
        self.busy.extend(times, utils_pct, powers_w[1:])
        self.history.extend(times, readings)
        self.samples += len(times)
        self.watched_s += times[-1] - self.read_at_s
        self.seconds_in[self.phase.name] += times[-1] - self.read_at_s
        self.last_reading, self.read_at_s = readings[-1], times[-1]
        activity, health, limit_w = self.activity, self.gpu.health, self.power_limit_w
        has_clocks = any(columns["sm_clock_mhz"]) or any(columns["throttle_mask"])
        for time_s, interval_s, util_pct, reading in zip(times, intervals_s, utils_pct, readings):
            activity.add(time_s, interval_s, util_pct, reading, limit_w)
            if has_clocks:  # the rest that it records comes from `health`, which is the same in all of these rows
                self.hardware.add(time_s, health, reading, util_pct if activity.state == "working" else None)

    def _update_memory_peaks(self, used_bytes: int) -> None:
        self.memory_peak_bytes = max(self.memory_peak_bytes or 0, used_bytes)
        self.memory_used_bytes_max = max(self.memory_used_bytes_max or 0, used_bytes)

    def _check_for_freed_memory(self, time_s: float, before_bytes: int | None, used_bytes: int) -> None:
        """Record a notable fall in used memory.

        If no job is known on the GPU, as in a log, a fall to nearly nothing is taken for a job's end instead.
        """
        if before_bytes is None or before_bytes - used_bytes < MIN_GROWTH_BYTES:
            return
        if not self.tenants and used_bytes < min(FREED_SHARE * before_bytes, before_bytes - GIB):
            self._start_new_run(time_s, memory_bytes=None)
        else:
            self._falls.append(Fall(time_s, before_bytes - used_bytes))

    def _start_new_run(self, time_s: float, memory_bytes: int | None) -> None:
        """Start afresh, as for a new job, so that the rules look no further back than `time_s`.

        `memory_bytes` is the first value of the new peak of used memory.
        """
        self._falls.clear()
        self.in_step_with.clear()
        self._earlier_pauses.extend(self.activity.pauses)
        self.since_s, self.memory_peak_bytes, self.activity = time_s, memory_bytes, Activity()

    def set_tenants(self, tenants: frozenset[str], time_s: float, started_s: float | None) -> bool:
        """Set the ids of the jobs that the GPU's readings are attributed to. The newest started at `started_s`.

        Return whether the GPU changed hands, in which case new jobs are judged afresh. A change from one set of several
        jobs to another set of several does not count.
        """
        changed_hands = tenants != self.tenants and min(len(tenants), len(self.tenants)) <= 1
        if changed_hands:
            if tenants:
                self._start_new_run(time_s, self.last_reading.memory_used_bytes)
                self._load_began_s = started_s
            self.growth = None
        self.tenants = tenants
        return changed_hands

    def update_phase(self, time_s: float) -> None:
        """Detect the GPU's memory growth and its phase (the pattern of its load, such as "steady") so far."""
        is_readable = self.gpu.status == "ok"
        self.activity.calibrate(self.history, self.since_s)
        self.growth = memory_growth(self.history, self.since_s, self._falls) if is_readable else None
        if self.growth:
            self.grew_at_s = time_s
        phase = self._detect_phase(time_s) if is_readable else Phase("unknown")
        if self._is_change_unconfirmed(phase, time_s):
            return
        if phase.name == "idle":
            self._load_began_s = time_s
        if phase.name != self.phase.name:
            self._record_change(phase, time_s)
        self.phase = phase

    def _record_change(self, phase: Phase, time_s: float) -> None:
        """Add a new phase to `phase_changes`, the timeline of the GPU's load.

        A stable phase is recognised only after it has lasted for a while. So it is backdated to the start of the window
        in which it was detected, and replaces the phases recorded since then.
        """
        changes = self.phase_changes
        began_s = time_s if phase.window_start_s is None else phase.window_start_s
        if len(changes) == 1 and self.phase.name == "unknown":  # the first phase also names the time before it
            self.seconds_in[phase.name] += self.seconds_in.pop("unknown", 0)
            changes.pop()
        if phase.name in STABLE:
            while changes and changes[-1].began_s >= began_s:
                changes.pop()
            if self._extends_last_phase(phase.name, began_s):
                began_s = changes.pop().began_s
        changes.add(began_s, phase.name)

    def _extends_last_phase(self, name: PhaseName, began_s: float) -> bool:
        """Return whether a new stable phase should absorb the last recorded one, instead of following it.

        It should if that one was stable too, belongs to the same job's run, and had the same name or was short.
        """
        if not self.phase_changes or self.phase.name not in STABLE:
            return False
        last = self.phase_changes[-1]
        is_stable_in_this_run = last.name in STABLE and last.began_s >= self.since_s
        return is_stable_in_this_run and (last.name == name or last.began_s > began_s - SHORT_PHASE_S)

    def _is_change_unconfirmed(self, phase: Phase, time_s: float) -> bool:
        """Return whether the newly detected `phase` is still too brief to replace the present stable phase.

        This also starts or clears the timer for that. Idle, stalled and unknown take effect at once, and so does any
        phase of a new job.
        """
        is_stable_in_this_run = self.phase.window_start_s is not None and self.phase.window_start_s >= self.since_s
        if is_stable_in_this_run and phase.name not in (self.phase.name, "idle", "stalled", "unknown"):
            self._other_phase_since_s = self._other_phase_since_s or time_s
            if time_s - self._other_phase_since_s < max(HICCUP_S, HICCUP_INTERVALS * self.history.interval_s):
                return True
        self._other_phase_since_s = None
        return False

    def _detect_phase(self, time_s: float) -> Phase:
        """Return the pattern of the GPU's load, with three corrections.

        A GPU that codes video is not idle. One that only draws a desktop at a low load is. A load is not stable while
        its memory still grows.
        """
        is_young = self._load_began_s is not None and time_s - self._load_began_s < WARM_UP_S
        phase = detect_phase(self.history, self.activity, self.since_s, self.power_limit_w, is_young)
        if phase.name == "idle" and self.codes_video and self.video_spans:
            return Phase("steady", max(self.video_spans[-1][0], self.since_s, time_s - WINDOWS[0].seconds))
        if self.only_graphics and phase.name != "unknown":
            util_pct = mean(self.history.since("util_pct", time_s - RECENT_S))
            if util_pct is not None and util_pct < DESKTOP_IDLE_PCT:
                return Phase("idle")
        if phase.name in STABLE and self.growth:
            return Phase("warming" if is_young else "drifting")
        if is_young and phase.name != "stalled" and self._is_allocating(time_s):
            return Phase("warming")
        return phase

    def _is_allocating(self, time_s: float) -> bool:
        """Return whether used memory jumped in the last seconds, to a level that this run had not reached before."""
        recent = self.history.since("memory_used_bytes", max(time_s - RECENT_S, self.since_s))
        if not recent or recent[-1] <= recent[0] * (1 + ALLOCATING_SHARE) + ALLOCATING_BYTES:
            return False
        earlier = self.history.since("memory_used_bytes", self.since_s)[: 1 - len(recent)]
        return recent[-1] > max(earlier, default=0)


def _can_add_in_bulk(columns: Mapping[str, Sequence[Any]]) -> bool:
    """Return whether these columns of readings are plain enough to be added without looking at each row.

    Utilization must always be known, and power and memory either always or never. There may be no utilization samples
    or energy counter from the driver, and no fall in memory so deep that it could be a job's end.
    """
    powers_w, used_bytes = columns["power_w"], columns["memory_used_bytes"]
    is_patchy = any(0 < column.count(None) < len(column) for column in (powers_w, used_bytes))
    is_from_driver = any(columns["util_samples_pct"]) or columns["energy_j"].count(None) < len(powers_w)
    if is_patchy or is_from_driver or None in columns["util_pct"][1:]:
        return False
    return bool(used_bytes[0] is None or min(used_bytes) >= FREED_SHARE * max(used_bytes))
