"""One GPU through a session: its history, exact totals and phases."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Sequence
from operator import add, itemgetter, mul, sub
from typing import TYPE_CHECKING

from gputop.advisor.session.activity import Activity, Pause
from gputop.advisor.session.growth import MIN_GROWTH_BYTES, Fall, Growth, memory_growth
from gputop.advisor.session.hardware import HardwareLog, is_limit_lowered
from gputop.advisor.session.history import READINGS_KEPT, History, Mean, mean
from gputop.advisor.session.phases import STABLE, Phase, PhaseChanges, PhaseName, detect_phase
from gputop.catalog import Card, Price
from gputop.samples import Gpu, Host, Reading
from gputop.units import GIB

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog

WARM_UP_S = 120  # how long after a load begins its unrest is still called warming
ALLOCATING_SHARE = 0.05  # memory that grew by this much in the last seconds is still being allocated
ALLOCATING_S = 10
HICCUP_S, STUB_S = 7, 120
DESKTOP_IDLE_PCT = 15  # a GPU that only draws a desktop
BREAK_INTERVALS, BREAK_MIN_S = 10, 60  # a longer hole in the readings separates two runs
FREED_SHARE, FALLS_KEPT = 0.15, 8
EARLIER_PAUSES_KEPT = 2000


class GpuTrack:
    def __init__(self, host: Host, gpu: Gpu, time_s: float, is_timed: bool = True) -> None:
        """Unless it `is_timed`, the seconds between its readings are unknown, and power gives no energy."""
        self.host, self.gpu, self.is_timed = host, gpu, is_timed
        self.card: Card | None = None
        self.price: Price | None = None
        self.power_peak_w: float | None = None  # the driver's limit, which binds, or else the catalog's
        self.default_limit_w: float | None = None
        self.history, self.activity, self.hardware = History(), Activity(), HardwareLog()
        self._earlier_pauses: deque[Pause] = deque(maxlen=EARLIER_PAUSES_KEPT)
        self.last_reading, self.read_at_s = Reading(), time_s
        self.samples = 0
        self.util_pct, self.power_w = Mean(), Mean()
        self.memory_used_bytes_max: int | None = None
        self.energy_j: float | None = None
        self.energy_estimated = False  # some of it is power times time, for want of the driver's counter
        self.watched_s = 0.0
        self.shown_s = self.shown_energy_j = 0.0  # with -u: those users' parts of `watched_s` and `energy_j`
        self.shown_shares: deque[tuple[float, float]] = deque(maxlen=READINGS_KEPT)  # when their share changed, to what
        self.was_settled = False  # a load was once stable for long enough to be judged
        self.phase = Phase("unknown")
        self.growth: Growth | None = None
        self._falls: deque[Fall] = deque(maxlen=FALLS_KEPT)
        self.grew_at_s: float | None = None
        self.phase_changes = PhaseChanges()
        self.phase_changes.add(time_s, "unknown")
        self.seconds_in: dict[PhaseName, float] = defaultdict(float)
        self.tenants: frozenset[str] = frozenset()
        self.only_graphics = False
        self.server: ServerLog | None = None  # if one has this GPU to itself
        self.since_s = time_s  # phases look no further back: before it another job ran, or nothing was read
        self.memory_peak_bytes: int | None = None  # since then
        self._load_began_s: float | None = None
        self._doubted_s: float | None = None
        self._resumed_s: float | None = None

    @property
    def index(self) -> int:
        return self.gpu.device.index

    @property
    def label(self) -> str:
        return self.card.label if self.card else (self.gpu.device.name or "unknown GPU").removeprefix("NVIDIA ")

    def identify(self, card: Card | None, price: Price | None) -> None:
        self.card, self.price = card, price
        self._note_limits()

    def _note_limits(self) -> None:
        tdp_w = self.card.tdp_w if self.card else None
        self.power_peak_w = self.gpu.health.power_limit_w or tdp_w
        self.default_limit_w = self.gpu.device.default_power_limit_w or tdp_w
        self.hardware.limit_lowered = is_limit_lowered(self.gpu.health, self.default_limit_w)

    @property
    def capacity_bytes(self) -> float | None:
        """What jobs can have in all, which is less than the total by the driver's reserve."""
        used, free = self.last_reading.memory_used_bytes, self.last_reading.memory_free_bytes
        return used + free if used is not None and free is not None else self.gpu.device.memory_total_bytes

    def add(self, time_s: float, gpu: Gpu) -> None:
        """This runs for each row of a log, so it compares where `max` would read better."""
        before, self.gpu, reading = self.gpu, gpu, gpu.reading
        if gpu.health is not before.health or gpu.device is not before.device:
            self._note_limits()
        if reading is None:
            return
        step_s, last = time_s - self.read_at_s, self.last_reading
        power_w, used_bytes = reading.power_w, reading.memory_used_bytes
        watched_before_s, energy_before_j = self.watched_s, self.energy_j
        if step_s > BREAK_MIN_S and self.samples > 1 and step_s > BREAK_INTERVALS * self.history.interval_s:
            self._start_afresh(time_s, None)
            step_s = 0
        elif self.samples and time_s != self._resumed_s:
            self.watched_s += step_s
            self.seconds_in[self.phase.name] += step_s
            if reading.energy_j is not None:
                self.energy_j = (self.energy_j or 0) + reading.energy_j
            elif power_w is not None and last.power_w is not None and self.is_timed:
                self.energy_j = (self.energy_j or 0) + (power_w + last.power_w) / 2 * step_s
                self.energy_estimated = True
        elif self.samples and reading.energy_j is not None:  # the driver's counter ran on through the silence
            self.energy_j = (self.energy_j or 0) + reading.energy_j
        if self.shown_shares and (share := self.shown_shares[-1][1]):
            self.shown_s += share * (self.watched_s - watched_before_s)
            self.shown_energy_j += share * ((self.energy_j or 0) - (energy_before_j or 0))
        if used_bytes is not None and (used_bytes != last.memory_used_bytes or self.memory_peak_bytes is None):
            self._note_freed(time_s, last.memory_used_bytes, used_bytes)
            self._note_peak(used_bytes)
        self.last_reading, self.read_at_s = reading, time_s
        self.samples += 1
        util_pct, activity = reading.mean_util_pct, self.activity
        self.history.add(time_s, reading)
        self.power_w.add(power_w)
        if util_pct is not None:
            self.util_pct.add(util_pct)
            activity.add(time_s, step_s, util_pct, reading, self.power_peak_w)
        self.hardware.add(time_s, gpu.health, reading, util_pct if activity.state == "working" else None)

    def set_shown_share(self, time_s: float, share: float) -> None:
        """Note how much of this GPU belongs to the users that -u names, from now on."""
        if share != self.shown_share_at(time_s):
            self.shown_shares.append((time_s, share))

    def shown_share_at(self, time_s: float) -> float:
        changes = bisect_right(self.shown_shares, time_s, key=itemgetter(0))
        return self.shown_shares[changes - 1][1] if changes else 0

    def resume(self, time_s: float) -> None:
        """Its host answers again. The silence counts as no time and no rest, and no energy is estimated for it."""
        silent_s, activity = time_s - self.read_at_s, self.activity
        if silent_s > max(BREAK_MIN_S, BREAK_INTERVALS * self.history.interval_s):
            self._start_afresh(time_s, None)
        activity.idle_since_s = activity.idle_since_s and activity.idle_since_s + silent_s
        activity.quiet_since_s = activity.quiet_since_s and activity.quiet_since_s + silent_s
        self.read_at_s = self._resumed_s = time_s

    def add_all(self, times: Sequence[float], gpus: Sequence[Gpu]) -> None:
        """As `add` does for each, in half the time where they are a log's ordinary rows."""
        _, readings, healths, _, _ = zip(*gpus)
        steps_s = list(map(sub, times, (self.read_at_s, *times)))
        alike = healths.count(self.gpu.health) == len(times) and all(readings) and self.is_timed
        if not (
            alike and self.gpu.reading and max(steps_s) <= BREAK_MIN_S and self._add_plain(times, steps_s, readings)
        ):
            for time_s, gpu in zip(times, gpus):
                self.add(time_s, gpu)
        self.gpu = gpus[-1]

    def _add_plain(self, times: Sequence[float], steps_s: Sequence[float], readings: Sequence[Reading]) -> bool:
        """False, with nothing done, if a value comes and goes or a job may have ended."""
        columns = dict(zip(Reading._fields, zip(self.last_reading, *readings)))
        (_, *utils), powers, used = columns["util_pct"], columns["power_w"], columns["memory_used_bytes"]
        if None in utils or any(0 < column.count(None) < len(column) for column in (powers, used)):
            return False
        if any(columns["util_samples_pct"]) or columns["energy_j"].count(None) < len(powers):
            return False
        if used[0] is not None and used.count(used[0]) < len(used):
            if min(used) < FREED_SHARE * max(used):
                return False
            for time_s, before_bytes, used_bytes in zip(times, used, used[1:]):
                self._note_freed(time_s, before_bytes, used_bytes)
            self._note_peak(max(used))
        if powers[0] is not None:
            self.power_w.extend(powers[1:])
            self.energy_j = (self.energy_j or 0) + sum(map(mul, map(add, powers, powers[1:]), steps_s)) / 2
            self.energy_estimated = True
        self.util_pct.extend(utils)
        self.history.extend(times, readings)
        self.samples += len(times)
        self.watched_s += times[-1] - self.read_at_s
        self.seconds_in[self.phase.name] += times[-1] - self.read_at_s
        self.last_reading, self.read_at_s = readings[-1], times[-1]
        activity, health, limit_w = self.activity, self.gpu.health, self.power_peak_w
        has_clocks = any(columns["sm_clock_mhz"]) or any(columns["throttle_mask"])
        for time_s, step_s, util_pct, reading in zip(times, steps_s, utils, readings):
            activity.add(time_s, step_s, util_pct, reading, limit_w)
            if has_clocks:  # without them, the next single reading tells it all that it needs
                self.hardware.add(time_s, health, reading, util_pct if activity.state == "working" else None)
        return True

    def _note_peak(self, used_bytes: int) -> None:
        self.memory_peak_bytes = max(self.memory_peak_bytes or 0, used_bytes)
        self.memory_used_bytes_max = max(self.memory_used_bytes_max or 0, used_bytes)

    def _note_freed(self, time_s: float, before_bytes: int | None, used_bytes: int) -> None:
        if before_bytes is None or before_bytes - used_bytes < MIN_GROWTH_BYTES:
            return
        if not self.tenants and used_bytes < min(FREED_SHARE * before_bytes, before_bytes - GIB):
            self._start_afresh(time_s, None)  # where no process is listed, this is all that shows a job's end
        else:
            self._falls.append(Fall(time_s, before_bytes - used_bytes))

    def _start_afresh(self, time_s: float, memory_bytes: int | None) -> None:
        self._falls.clear()
        self._earlier_pauses.extend(self.activity.pauses)
        self.since_s, self.memory_peak_bytes, self.activity = time_s, memory_bytes, Activity()

    @property
    def pauses(self) -> Sequence[Pause]:
        """Those that have ended, of every job in the session, oldest first."""
        return [*self._earlier_pauses, *self.activity.pauses]

    def set_tenants(self, tenants: frozenset[str], time_s: float, started_s: float | None) -> bool:
        """Takes the jobs that the figures belong to, and the newest one's start. Whether a lone job came or went."""
        changed_hands = tenants != self.tenants and min(len(tenants), len(self.tenants)) <= 1
        if changed_hands:
            if tenants:
                self._start_afresh(time_s, self.last_reading.memory_used_bytes)
                self._load_began_s = started_s
            self.growth = None
        self.tenants = tenants
        return changed_hands

    def update_phase(self, time_s: float) -> None:
        readable = self.gpu.status == "ok"
        self.activity.calibrate(self.history, self.since_s)
        self.growth = memory_growth(self.history, self.since_s, self._falls) if readable else None
        if self.growth:
            self.grew_at_s = time_s
        phase = self._detect(time_s) if readable else Phase("unknown")
        if self._too_soon_to_leave(phase, time_s):
            return
        if phase.name == "idle":
            self._load_began_s = time_s
        if phase.name != self.phase.name:
            self._record_change(phase, time_s)
        self.phase = phase

    def _record_change(self, phase: Phase, time_s: float) -> None:
        """A stable phase is recognised late, and takes over the short ones that its window covers."""
        changes, began_s = self.phase_changes, time_s if phase.window_start_s is None else phase.window_start_s
        if len(changes) == 1 and self.phase.name == "unknown":  # what was watched has a name now
            self.seconds_in[phase.name] += self.seconds_in.pop("unknown", 0)
            changes.pop()
        while changes and phase.name in STABLE and changes[-1][0] >= began_s:
            changes.pop()
        renamed = changes and phase.name in STABLE and self.phase.name in STABLE and changes[-1][1] in STABLE
        if (
            renamed
            and changes[-1][0] >= self.since_s
            and (changes[-1][1] == phase.name or changes[-1][0] > began_s - STUB_S)
        ):
            began_s = changes.pop()[0]  # the same phase, seen for longer
        changes.add(began_s, phase.name)

    def _too_soon_to_leave(self, phase: Phase, time_s: float) -> bool:
        """A stable phase outlives a hiccup. Idle and stalled have waited already, and a new job starts afresh."""
        same_job = self.phase.window_start_s is not None and self.phase.window_start_s >= self.since_s
        if not same_job or phase.name in (self.phase.name, "idle", "stalled", "unknown"):
            self._doubted_s = None
            return False
        self._doubted_s = self._doubted_s or time_s
        if time_s - self._doubted_s < max(HICCUP_S, 1.5 * self.history.interval_s):
            return True
        self._doubted_s = None
        return False

    def _detect(self, time_s: float) -> Phase:
        young = self._load_began_s is not None and time_s - self._load_began_s < WARM_UP_S
        phase = detect_phase(self.history, self.activity, self.since_s, self.power_peak_w, young)
        if self.only_graphics and phase.name != "unknown":
            util_pct = mean(self.history.since("util_pct", time_s - ALLOCATING_S))
            if util_pct is not None and util_pct < DESKTOP_IDLE_PCT:
                return Phase("idle")
        if phase.name in STABLE and self.growth:
            return Phase("warming" if young else "drifting")
        used = self.history.since("memory_used_bytes", max(time_s - ALLOCATING_S, self.since_s))
        if young and phase.name != "stalled" and used and used[-1] > used[0] * (1 + ALLOCATING_SHARE) + 2**26:
            earlier = self.history.since("memory_used_bytes", self.since_s)[: 1 - len(used)]
            return Phase("warming") if used[-1] > max(earlier, default=0) else phase
        return phase

    @property
    def working_since_s(self) -> float:
        return max(self.since_s, self._load_began_s or 0)

    @property
    def phase_began_s(self) -> float:
        return self.phase_changes[-1][0]
