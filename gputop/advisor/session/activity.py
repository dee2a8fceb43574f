"""Classify each reading of a GPU as working, light, resting or waiting, and find the pauses in its work."""

from bisect import bisect_left
from collections import deque
from math import inf
from typing import Literal, NamedTuple

from gputop.advisor.session.history import History, Mean, known
from gputop.samples import Reading
from gputop.units import MIB

# "light" is well below the job's usual level, as in evaluation. "waiting" is spinning in NCCL for another rank.
State = Literal["working", "light", "resting", "waiting"]

IDLE_PCT = 2  # a desktop or a health check keeps a GPU at 1 or 2%
RESTING_SHARE = 0.12  # of the working level: a rank that saves reads up to 8% while it copies its weights out
LIGHT_SHARE, FULL_SHARE = 0.6, 0.9  # of the working level
MIN_LEVEL_PCT = 15  # under this, a pause cannot be told from rounding
LEVEL_QUANTILE, LEVEL_READINGS = 0.85, 200  # the working level is this quantile of about this many readings
POWER_READINGS = 5  # the working power is the highest median of this many readings
SPINNING_PCT = 95
# A rank that waits in NCCL reads 100% at about a quarter of its working power, and a small card at about half.
WAITING_POWER_SHARE = 0.45  # of the working power, if the memory bus is not measured
QUIET_BUS_POWER_SHARE = 0.7  # of the working power, if the memory bus is nearly idle
SILENT_BUS_PCT, SILENT_BUS_LIMIT_SHARE = 0.5, 0.55  # of the power limit, if the memory bus reads zero
SPIKE_SHARE, SPIKE_W = 1.2, 10  # a step between two saves lifts one reading of power by half, and noise by a few watts
ALLOCATION_BYTES = 64 * MIB
MIN_PAUSE_S, MAX_PAUSE_S = 10, 1800
# With less work before it, a rest is a gap between steps. A log's readings can beat with the steps, so it needs more.
MIN_WORK_S, MIN_LOGGED_WORK_S, MIN_WORK_SHARE = 8, 15, 0.7
# Counters and power cover more of the interval than utilization does, and must fall to this share in a pause.
PAUSE_INTENSITY_SHARE = 0.85
FLICKER_S = 3  # work this short between two light stretches is noise in one evaluation
HOLE_INTERVALS = 3  # an interval this many times the one before is a hole in the readings
MIN_STOP_S, MIN_STOP_READINGS = 2.5, 3  # a short save takes this long. If other ranks wait for it, it is a pause
LONG_IDLE_S = 250  # longer than a slow save or a start-up
SPARSE_INTERVAL_S = 8  # a reading covers a second at most, so readings this far apart are like independent draws
MIN_SPARSE_READINGS = 4  # of a pause, and of the work before it: fewer cannot time either
MAX_CHANCE = 0.001  # a series of low readings that is likelier than this may be scatter. A log has many such series
PAUSES_KEPT, WAITS_KEPT, IDLE_SPELLS_KEPT = 200, 600, 1000


class Pause(NamedTuple):
    """A finished break in a job's work, such as a checkpoint or an evaluation."""

    start_s: float
    end_s: float
    kind: State  # the state of most of its readings

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


class IdleSpell(NamedTuple):
    """A long period in which a GPU ran no kernel."""

    start_s: float
    end_s: float
    held_bytes: int

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


class Activity:
    """Follows one job on one GPU, reading by reading: its present state, how long that has lasted, and its pauses."""

    def __init__(self) -> None:
        """Start in the "resting" state. The others are "working", "light" and "waiting" (for another rank)."""
        self.state: State = "resting"
        self.pauses: deque[Pause] = deque(maxlen=PAUSES_KEPT)
        self.idle_spells: deque[IdleSpell] = deque(maxlen=IDLE_SPELLS_KEPT)  # those that have ended
        self.is_sparse = False  # the readings are far apart, and the driver's samples do not fill the time between
        self.began_s: float | None = None  # its first work, or its first wait for another rank
        self.worked_s = 0.0
        self.low_since_s: float | None = None  # since when it has not been in the "working" state
        self.quiet_since_s: float | None = None  # since when it has been idle or waiting, without a power spike
        self.idle_since_s: float | None = None  # since when it has run no kernel
        self.short_stop_ended_s = -inf  # when it last came back from a stop of a few seconds
        self.working_power_w = 0.0
        self.resting_power_w = inf  # the least that it has drawn at rest since its work began
        self.waiting_ceiling_w = 0.0  # the most that it draws while waiting, judging by the job's other GPUs
        self.level_pct = 0.0  # its usual utilization while working
        self._waiting_times_s: deque[float] = deque(maxlen=WAITS_KEPT)
        self._low_state_counts: dict[State, int] = {}  # of the readings since `low_since_s`
        self._working_readings = self._scattered_readings = 0  # the second are low ones that chance can explain
        # When the work since the last long rest began, and `worked_s` at that time.
        self._work_began_s, self._worked_earlier_s = inf, 0.0
        self._resumed_s = -inf  # when work last resumed after a break of a few seconds
        self._last_reading, self._interval_s = Reading(), inf
        self._low_intensity, self._work_intensity = Mean(), Mean()  # SM activity or, without counters, power
        self._quiet_power_w = Mean()

    def calibrate(self, history: History, since_s: float) -> None:
        """Update the job's usual utilization and power while it works, from its readings since `since_s`.

        The utilization is a high quantile of a subsample. The power is the highest that the median of the latest few
        readings has been.
        """
        first = bisect_left(history.times, since_s)
        stride = (len(history.times) - first) // LEVEL_READINGS | 1  # odd, in case busy and idle readings alternate
        if utils_pct := sorted(known(history.columns["util_pct"][first::stride])):
            self.level_pct = utils_pct[int(LEVEL_QUANTILE * len(utils_pct))]
        first_recent = max(first, len(history.times) - POWER_READINGS)
        if powers_w := sorted(known(history.columns["power_w"][first_recent:])):
            self.working_power_w = max(self.working_power_w, powers_w[len(powers_w) // 2])

    def add(self, time_s: float, interval_s: float, util_pct: float, reading: Reading, limit_w: float | None) -> None:
        """Classify a reading taken `interval_s` after the last, and update the timers and the pauses.

        `limit_w` is the GPU's power limit. `low_since_s` times any spell in which the GPU is not working normally.
        """
        missed_readings = interval_s > HOLE_INTERVALS * self._interval_s
        if missed_readings and self.low_since_s and not self.is_pausing(time_s - interval_s):
            self.low_since_s = time_s  # or the unread time would make a short dip between steps look like a pause
        self.is_sparse = min(interval_s, self._interval_s) >= SPARSE_INTERVAL_S and not reading.util_samples_pct
        self._interval_s, idle_since_s = interval_s, self.idle_since_s
        self.state = state = self._classify(util_pct, reading, limit_w)
        if util_pct <= IDLE_PCT or state == "waiting":
            self._update_idle_timers(time_s, util_pct, reading)
        else:
            self.idle_since_s = self.quiet_since_s = None
        if idle_since_s is not None and self.idle_since_s is None:
            self._end_idle_spell(idle_since_s, time_s)
        self._last_reading = reading
        if self.began_s is None and state in ("working", "waiting"):
            self.began_s = self._work_began_s = time_s
        intensity = reading.power_w if reading.sm_active_pct is None else reading.sm_active_pct
        if state == "working":
            if self.low_since_s is not None:
                self._resume_work(self.low_since_s, time_s)
            self.worked_s += interval_s
            self._working_readings += 1
            self._work_intensity.add(intensity)
        else:
            self._add_low_reading(time_s, intensity)
            if state == "resting" and self.worked_s >= MIN_WORK_S and reading.power_w:
                self.resting_power_w = min(self.resting_power_w, reading.power_w)

    @property
    def may_be_scatter(self) -> bool:
        """Whether the present series of low readings may only have fallen into gaps between steps by chance.

        That is possible in sparse readings. The more of the job's earlier readings fell into gaps, the longer a series
        must be to show that the work has really stopped.
        """
        if not self.is_sparse or self._low_state_counts.get("waiting", 0) > 1:  # no gap between steps reads like that
            return False
        low_readings = sum(self._low_state_counts.values())
        # Adding one low and one working reading gives even odds for a job of which nothing is known yet.
        gap_share = (self._scattered_readings + 1) / (self._scattered_readings + self._working_readings + 2)
        return low_readings < MIN_SPARSE_READINGS or gap_share**low_readings > MAX_CHANCE

    def _end_idle_spell(self, start_s: float, end_s: float) -> None:
        """Record the idle spell that has just ended, if it was long and is not mere scatter."""
        if end_s - start_s >= LONG_IDLE_S and not self.may_be_scatter:
            self.idle_spells.append(IdleSpell(start_s, end_s, self._last_reading.memory_used_bytes or 0))

    def _add_low_reading(self, time_s: float, intensity: float | None) -> None:
        """Count a reading in which the GPU was not working normally. The first of a series starts `low_since_s`.

        `intensity` is the reading's SM activity or, without counters, its power.
        """
        if self.low_since_s is None:
            self.low_since_s, self._low_state_counts, self._low_intensity = time_s, {}, Mean()
        self._low_intensity.add(intensity)
        self._low_state_counts[self.state] = self._low_state_counts.get(self.state, 0) + 1

    def _update_idle_timers(self, time_s: float, util_pct: float, reading: Reading) -> None:
        """Start, keep or clear two timers, for a reading that looks idle or shows waiting for another rank.

        `idle_since_s` runs while the GPU runs no kernel. `quiet_since_s` runs while it is either idle or waiting, and
        is cleared by a spike in power, which shows work.
        """
        is_waiting = self.state == "waiting"
        if is_waiting:
            self._waiting_times_s.append(time_s)
        is_idle = util_pct <= IDLE_PCT and not self._worked_since_last_reading(reading)
        if not is_idle:
            self.idle_since_s = None
        elif self.idle_since_s is None:
            self.idle_since_s = time_s
        if not (is_idle or is_waiting) or self._is_power_spike(reading):
            self.quiet_since_s = None
            return
        if self.quiet_since_s is None:
            self.quiet_since_s, self._quiet_power_w = time_s, Mean()
        self._quiet_power_w.add(reading.power_w)

    def _worked_since_last_reading(self, reading: Reading) -> bool:
        """Return whether memory, energy or counters show work that the utilization missed.

        Readings that are far apart may all fall into gaps, but energy and counters cover the time between them.
        """
        if (reading.memory_used_bytes or 0) > (self._last_reading.memory_used_bytes or inf) + ALLOCATION_BYTES:
            return True
        if self._interval_s < MIN_PAUSE_S:
            return False
        mean_power_w = (reading.energy_j or 0) / self._interval_s
        drew_more = reading.power_w is not None and mean_power_w > SPIKE_SHARE * reading.power_w + SPIKE_W
        return drew_more or max(reading.sm_active_pct or 0, reading.dram_pct or 0) > IDLE_PCT

    def _classify(self, util_pct: float, reading: Reading, limit_w: float | None) -> State:
        """Return the state that one reading shows, judged against the job's usual working level."""
        level_pct = self.level_pct
        if util_pct >= SPINNING_PCT and self._is_busy_waiting(reading, limit_w) and not self._is_power_spike(reading):
            return "waiting"
        if util_pct <= IDLE_PCT or util_pct <= RESTING_SHARE * level_pct:
            return "resting"
        if util_pct >= LIGHT_SHARE * level_pct or level_pct < MIN_LEVEL_PCT:
            return "working"
        has_full_steps = max(reading.util_samples_pct, default=0) >= FULL_SHARE * level_pct  # with gaps between them
        return "working" if has_full_steps else "light"

    def _is_busy_waiting(self, reading: Reading, limit_w: float | None) -> bool:
        """Return whether a GPU at full utilization only spins, as in NCCL: low power, and idle memory and cores."""
        bus_pct = reading.dram_pct if reading.memory_bus_pct is None else reading.memory_bus_pct
        if reading.power_w is None or (bus_pct or 0) > IDLE_PCT:
            return False
        if max(reading.tensor_pct or 0, reading.fp32_pct or 0, reading.fp64_pct or 0) > IDLE_PCT:
            return False
        return reading.power_w <= self._max_spinning_power_w(bus_pct, limit_w)

    def _max_spinning_power_w(self, bus_pct: float | None, limit_w: float | None) -> float:
        """Return the most power that a GPU can draw while it only spins, waiting for another rank.

        It is a share of the job's working power, or the ceiling that its other GPUs suggest if that is higher. More is
        allowed if `bus_pct`, the memory bus's activity, is measured and so confirms that nothing is computed. If that
        reads zero, a share of the power limit `limit_w` is allowed too.
        """
        share = WAITING_POWER_SHARE if bus_pct is None else QUIET_BUS_POWER_SHARE
        power_w = max(share * self.working_power_w, self.waiting_ceiling_w)
        if limit_w and bus_pct is not None and bus_pct < SILENT_BUS_PCT:
            return max(power_w, SILENT_BUS_LIMIT_SHARE * limit_w)
        return power_w

    def _is_power_spike(self, reading: Reading) -> bool:
        """Return whether power jumped, which shows work that the utilization hides.

        It must exceed the last reading's and, if the GPU has been idle or waiting, its mean power during that time.
        """
        power_w = reading.power_w or 0
        if power_w <= SPIKE_SHARE * (self._last_reading.power_w or inf) + SPIKE_W:
            return False
        return self.quiet_since_s is None or power_w > SPIKE_SHARE * (self._quiet_power_w.value or 0) + SPIKE_W

    def _resume_work(self, start_s: float, end_s: float) -> None:
        """Handle a return to work, after a time of low load from `start_s` to `end_s`.

        That time is recorded as a pause (such as a checkpoint), joined to the last pause, or ignored as a gap between
        steps. Unless it was brief, the totals of uninterrupted work then start afresh.
        """
        self.low_since_s, readings_by_state = None, self._low_state_counts
        if self._working_readings and self.may_be_scatter:
            self._scattered_readings += sum(readings_by_state.values())
            return
        is_short_save = False
        if self._is_short_stop(start_s, end_s):
            self.short_stop_ended_s = end_s
            is_short_save = 2 * readings_by_state.get("waiting", 0) >= sum(readings_by_state.values())
        if end_s - start_s >= MIN_STOP_S:
            self._resumed_s = end_s
        if end_s - start_s < MIN_PAUSE_S and "light" not in readings_by_state and not is_short_save:
            return
        rest = Pause(start_s, end_s, kind=max(readings_by_state, key=readings_by_state.__getitem__))
        if self._continues_last_pause(rest):
            self.pauses[-1] = self.pauses[-1]._replace(end_s=end_s)
        elif is_short_save:
            self.pauses.append(rest)
        elif rest.length_s < MIN_PAUSE_S or sum(readings_by_state.values()) < 2:
            return
        elif self._is_pause(rest):
            self.pauses.append(rest)
        self._work_began_s, self._worked_earlier_s, self._work_intensity = end_s, self.worked_s, Mean()

    def _is_short_stop(self, start_s: float, end_s: float) -> bool:
        """Return whether the GPU has just rested or waited for a few seconds after longer work, as in a short save.

        A slow rank makes the others wait in every step instead, with little work in between.
        """
        if not (self.worked_s and MIN_STOP_S <= end_s - start_s < MIN_PAUSE_S):
            return False
        stopped_readings = self._low_state_counts.get("waiting", 0) + self._low_state_counts.get("resting", 0)
        return stopped_readings >= MIN_STOP_READINGS and start_s - self._resumed_s >= end_s - start_s

    def _continues_last_pause(self, rest: Pause) -> bool:
        """Return whether this spell of light load follows another so closely that both are one noisy evaluation."""
        if not (self.pauses and rest.kind == self.pauses[-1].kind == "light"):
            return False
        return rest.start_s - self.pauses[-1].end_s <= min(FLICKER_S, rest.length_s / 2)

    def _is_pause(self, rest: Pause) -> bool:
        """Return whether a long spell of low load is a pause in real work, such as a checkpoint.

        Waiting for another rank always is, once the job has worked. Otherwise enough nearly unbroken work must come
        before it, and SM activity or power must have dropped during it.
        """
        if rest.length_s > MAX_PAUSE_S:
            return False
        if rest.kind == "waiting" and self.worked_s:  # a wait before any step is start-up
            return True
        since_last_rest_s, busy_s = rest.start_s - self._work_began_s, self.worked_s - self._worked_earlier_s
        has_driver_samples = bool(self._last_reading.util_samples_pct)  # a log has none, and needs a longer look
        min_work_s: float = MIN_WORK_S if has_driver_samples else MIN_LOGGED_WORK_S
        if self.is_sparse:
            min_work_s = MIN_SPARSE_READINGS * self._interval_s - SPARSE_INTERVAL_S / 2  # readings are not on time
        if since_last_rest_s < min_work_s or busy_s < MIN_WORK_SHARE * since_last_rest_s:
            return False
        low_intensity, work_intensity = self._low_intensity.value, self._work_intensity.value
        return (
            low_intensity is None or work_intensity is None or low_intensity <= PAUSE_INTENSITY_SHARE * work_intensity
        )

    def skip_time(self, seconds: float) -> None:
        """Move the starts of the idle timers forward, so that `seconds` without readings do not count as idle."""
        if self.idle_since_s:
            self.idle_since_s += seconds
        if self.quiet_since_s:
            self.quiet_since_s += seconds

    def waiting_share(self, since_s: float, reading_count: int) -> float:
        """Return the share of the readings since `since_s` in which the GPU was spinning for another rank."""
        return (len(self._waiting_times_s) - bisect_left(self._waiting_times_s, since_s)) / reading_count

    def is_pausing(self, time_s: float) -> bool:
        """Return whether the GPU has by then been out of work for so long that a pause may have begun."""
        return self.low_since_s is not None and time_s - self.low_since_s >= MIN_PAUSE_S / 2
