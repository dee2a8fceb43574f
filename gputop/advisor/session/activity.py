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
PAUSE_EFFORT_SHARE = 0.85  # counters and power cover more of the interval than utilization does, and must fall with it
FLICKER_S = 3  # work this short between two light stretches is noise in one evaluation
HOLE_INTERVALS = 3  # an interval this many times the one before is a hole in the readings
PAUSES_KEPT, WAITS_KEPT = 200, 600


class Pause(NamedTuple):
    """A finished break in a job's work, such as a checkpoint or an evaluation."""

    start_s: float
    end_s: float
    kind: State  # the state of most of its readings

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


class Activity:
    """Follows one job on one GPU, reading by reading: its present state, how long that has lasted, and its pauses."""

    def __init__(self) -> None:
        self.state: State = "resting"
        self.pauses: deque[Pause] = deque(maxlen=PAUSES_KEPT)
        self.began_s: float | None = None  # its first work, or its first wait for another rank
        self.worked_s = 0.0
        self.low_since_s: float | None = None  # since when it has not been in the "working" state
        self.quiet_since_s: float | None = None  # since when it has been idle or waiting, without a power spike
        self.idle_since_s: float | None = None  # since when it has run no kernel
        self.working_power_w = 0.0
        self.waiting_ceiling_w = 0.0  # the most that it draws while waiting, judging by the job's other GPUs
        self.level_pct = 0.0  # its usual utilization while working
        self._waiting_times_s: deque[float] = deque(maxlen=WAITS_KEPT)
        self._low_state_counts: dict[State, int] = {}  # of the readings since `low_since_s`
        self._stretch_began_s, self._worked_before_stretch_s = inf, 0.0  # a stretch is the work between long rests
        self._last_reading, self._interval_s = Reading(), inf
        self._low_effort, self._work_effort = Mean(), Mean()  # effort is SM activity or, without counters, power
        self._quiet_power_w = Mean()

    def calibrate(self, history: History, since_s: float) -> None:
        """Update the job's working utilization and working power from its readings since `since_s`."""
        first = bisect_left(history.times, since_s)
        stride = (len(history.times) - first) // LEVEL_READINGS | 1  # odd, so that it sees both of alternating values
        if utils_pct := sorted(known(history.columns["util_pct"][first::stride])):
            self.level_pct = utils_pct[int(LEVEL_QUANTILE * len(utils_pct))]
        first_recent = max(first, len(history.times) - POWER_READINGS)
        if powers_w := sorted(known(history.columns["power_w"][first_recent:])):
            self.working_power_w = max(self.working_power_w, powers_w[len(powers_w) // 2])

    def add(self, time_s: float, interval_s: float, util_pct: float, reading: Reading, limit_w: float | None) -> None:
        """Classify a reading taken `interval_s` after the last, and update the timers and the pauses."""
        follows_hole = interval_s > HOLE_INTERVALS * self._interval_s
        if follows_hole and self.low_since_s and not self.is_pausing(time_s - interval_s):
            self.low_since_s = time_s  # a gap between steps, then a hole in the readings, is no pause
        self._interval_s = interval_s
        self.state = state = self._classify(util_pct, reading, limit_w)
        if util_pct <= IDLE_PCT or state == "waiting":
            self._update_idle_timers(time_s, util_pct, reading)
        else:
            self.idle_since_s = self.quiet_since_s = None
        self._last_reading = reading
        if self.began_s is None and state in ("working", "waiting"):
            self.began_s = self._stretch_began_s = time_s
        effort = reading.power_w if reading.sm_active_pct is None else reading.sm_active_pct
        if state == "working":
            if self.low_since_s is not None:
                self._end_rest(self.low_since_s, time_s)
            self.worked_s += interval_s
            self._work_effort.add(effort)
        else:
            self._add_low_reading(time_s, effort)

    def _add_low_reading(self, time_s: float, effort: float | None) -> None:
        """Count a reading in which the GPU did not work. The first one starts a rest, which may become a pause."""
        if self.low_since_s is None:
            self.low_since_s, self._low_state_counts, self._low_effort = time_s, {}, Mean()
        self._low_effort.add(effort)
        self._low_state_counts[self.state] = self._low_state_counts.get(self.state, 0) + 1

    def _update_idle_timers(self, time_s: float, util_pct: float, reading: Reading) -> None:
        """Start, keep or clear `idle_since_s` and `quiet_since_s`, for a reading that looks idle or waiting."""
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
        if util_pct >= SPINNING_PCT and self._only_spins(reading, limit_w) and not self._is_power_spike(reading):
            return "waiting"
        if util_pct <= IDLE_PCT or util_pct <= RESTING_SHARE * level_pct:
            return "resting"
        if util_pct >= LIGHT_SHARE * level_pct or level_pct < MIN_LEVEL_PCT:
            return "working"
        has_full_steps = max(reading.util_samples_pct, default=0) >= FULL_SHARE * level_pct  # with gaps between them
        return "working" if has_full_steps else "light"

    def _only_spins(self, reading: Reading, limit_w: float | None) -> bool:
        """Return whether a fully utilized GPU computes nothing: its memory bus and cores idle, at low power."""
        bus_pct = reading.dram_pct if reading.memory_bus_pct is None else reading.memory_bus_pct
        if reading.power_w is None or (bus_pct or 0) > IDLE_PCT:
            return False
        if max(reading.tensor_pct or 0, reading.fp32_pct or 0, reading.fp64_pct or 0) > IDLE_PCT:
            return False
        return reading.power_w <= self._max_spinning_power_w(bus_pct, limit_w)

    def _max_spinning_power_w(self, bus_pct: float | None, limit_w: float | None) -> float:
        """Return the most power that still counts as spinning. The more surely the bus is idle, the higher it is."""
        share = WAITING_POWER_SHARE if bus_pct is None else QUIET_BUS_POWER_SHARE
        power_w = max(share * self.working_power_w, self.waiting_ceiling_w)
        if limit_w and bus_pct is not None and bus_pct < SILENT_BUS_PCT:
            return max(power_w, SILENT_BUS_LIMIT_SHARE * limit_w)
        return power_w

    def _is_power_spike(self, reading: Reading) -> bool:
        """Return whether power jumped above both the last reading and the mean while quiet, which shows some work."""
        power_w = reading.power_w or 0
        if power_w <= SPIKE_SHARE * (self._last_reading.power_w or inf) + SPIKE_W:
            return False
        return self.quiet_since_s is None or power_w > SPIKE_SHARE * (self._quiet_power_w.value or 0) + SPIKE_W

    def _end_rest(self, start_s: float, end_s: float) -> None:
        """Handle a return to work: record the rest as a pause, join it to the last pause, or ignore it as a gap."""
        self.low_since_s, counts = None, self._low_state_counts
        if end_s - start_s < MIN_PAUSE_S and "light" not in counts:
            return
        rest = Pause(start_s, end_s, kind=max(counts, key=counts.__getitem__))
        if self._continues_last_pause(rest):
            self.pauses[-1] = self.pauses[-1]._replace(end_s=end_s)
        elif rest.length_s < MIN_PAUSE_S or sum(counts.values()) < 2:
            return
        elif self._is_pause(rest):
            self.pauses.append(rest)
        self._stretch_began_s, self._worked_before_stretch_s, self._work_effort = end_s, self.worked_s, Mean()

    def _continues_last_pause(self, rest: Pause) -> bool:
        """Return whether only a flicker of work separates two light stretches, as in a noisy evaluation."""
        if not (self.pauses and rest.kind == self.pauses[-1].kind == "light"):
            return False
        return rest.start_s - self.pauses[-1].end_s <= min(FLICKER_S, rest.length_s / 2)

    def _is_pause(self, rest: Pause) -> bool:
        """Return whether a long rest interrupted real work, unlike start-up or the gaps of a job that barely works."""
        if rest.length_s > MAX_PAUSE_S:
            return False
        if rest.kind == "waiting" and self.worked_s:  # a wait before any step is start-up
            return True
        stretch_s = rest.start_s - self._stretch_began_s
        min_stretch_s = MIN_WORK_S if self._last_reading.util_samples_pct else MIN_LOGGED_WORK_S
        if stretch_s < min_stretch_s or self.worked_s - self._worked_before_stretch_s < MIN_WORK_SHARE * stretch_s:
            return False
        low_effort, work_effort = self._low_effort.value, self._work_effort.value
        return low_effort is None or work_effort is None or low_effort <= PAUSE_EFFORT_SHARE * work_effort

    def skip_time(self, seconds: float) -> None:
        """Move the idle and quiet timers forward, so that seconds without readings do not count as rest."""
        if self.idle_since_s:
            self.idle_since_s += seconds
        if self.quiet_since_s:
            self.quiet_since_s += seconds

    def waiting_share(self, since_s: float, readings: int) -> float:
        """Return the share of the readings since `since_s`, of which there are `readings`, in which the GPU waited."""
        return (len(self._waiting_times_s) - bisect_left(self._waiting_times_s, since_s)) / readings

    def is_pausing(self, time_s: float) -> bool:
        """Return whether the GPU has by then been out of work for so long that a pause may have begun."""
        return self.low_since_s is not None and time_s - self.low_since_s >= MIN_PAUSE_S / 2
