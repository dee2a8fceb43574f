"""Whether a GPU works, rests or only waits, reading by reading, and the pauses that this makes."""

from bisect import bisect_left
from collections import deque
from math import inf
from typing import Literal, NamedTuple

from gputop.advisor.session.history import History, Mean, known
from gputop.samples import Reading
from gputop.units import MIB

State = Literal["working", "light", "resting", "waiting"]

IDLE_PCT = 2  # a desktop or a health check keeps a GPU at 1 or 2%
RESTING_SHARE = 0.12  # of the working level: a rank that saves reads up to 8% while it copies its weights out
LIGHT_SHARE, FULL_SHARE = 0.6, 0.9
MIN_LEVEL_PCT = 15  # under this, a pause cannot be told from rounding
LEVEL_QUANTILE, LEVEL_READINGS = 0.85, 200
SPINNING_PCT = 95
# A rank that waits in NCCL reads 100% at about a quarter of its working power, and a small card at about half.
WAITING_POWER_SHARE, QUIET_BUS_POWER_SHARE, SILENT_BUS_LIMIT_SHARE = 0.45, 0.7, 0.55
BLIP_SHARE, BLIP_W = 1.2, 10  # a step between two saves lifts one reading of power by half, and noise by a few watts
ALLOCATION_BYTES = 64 * MIB
MIN_PAUSE_S, MAX_PAUSE_S = 10, 1800
# With less work before it, a rest is a gap between steps. A log's readings can beat with the steps, so it needs more.
MIN_WORK_S, MIN_LOGGED_WORK_S, MIN_WORK_SHARE = 8, 15, 0.7
RESTFUL_SHARE = 0.85  # counters and power cover more of the interval than utilization does, and must fall with it
FLICKER_S, HOLE_STEPS = 3, 3
PAUSES_KEPT, WAITS_KEPT = 200, 600


class Pause(NamedTuple):
    start_s: float
    end_s: float
    kind: State

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


class Activity:
    """Of one job on one GPU."""

    def __init__(self) -> None:
        self.state: State = "resting"
        self.pauses: deque[Pause] = deque(maxlen=PAUSES_KEPT)
        self.began_s: float | None = None  # its first work, or its first wait for another rank
        self.worked_s = 0.0
        self.low_since_s: float | None = None  # it has not worked since
        self.quiet_since_s: float | None = None  # nor shown a sign of life
        self.idle_since_s: float | None = None  # nor run a kernel
        self.working_power_w = 0.0
        self.waiting_ceiling_w = 0.0  # what the job's other GPUs show that a waiting one draws at most
        self.level_pct = 0.0
        self._recent_waits: deque[float] = deque(maxlen=WAITS_KEPT)
        self._low_readings: dict[State, int] = {}
        self._stretch_began_s, self._worked_before_s = inf, 0.0
        self._last, self._step_s = Reading(), inf
        self._low_effort, self._work_effort, self._quiet_power_w = Mean(), Mean(), Mean()

    def calibrate(self, history: History, since_s: float) -> None:
        first = bisect_left(history.times, since_s)
        stride = (len(history.times) - first) // LEVEL_READINGS | 1
        if loads := sorted(known(history.columns["util_pct"][first::stride])):
            self.level_pct = loads[int(LEVEL_QUANTILE * len(loads))]
        if powers := sorted(known(history.columns["power_w"][max(first, len(history.times) - 5) :])):
            self.working_power_w = max(self.working_power_w, powers[len(powers) // 2])

    def add(self, time_s: float, step_s: float, util_pct: float, reading: Reading, limit_w: float | None) -> None:
        if step_s > HOLE_STEPS * self._step_s and self.low_since_s and not self.is_pausing(time_s - step_s):
            self.low_since_s = time_s  # a gap between steps, then a hole in the readings, is no pause
        self._step_s = step_s
        self.state = state = self._classify(util_pct, reading, limit_w)
        if util_pct <= IDLE_PCT or state == "waiting":
            self._note_stillness(time_s, util_pct, reading)
        else:
            self.idle_since_s = self.quiet_since_s = None
        self._last = reading
        if self.began_s is None and state in ("working", "waiting"):
            self.began_s = self._stretch_began_s = time_s
        effort = reading.power_w if reading.sm_active_pct is None else reading.sm_active_pct
        if state == "working":
            if self.low_since_s is not None:
                self._resume(self.low_since_s, time_s)
            self.worked_s += step_s
            self._work_effort.add(effort)
        else:
            if self.low_since_s is None:
                self.low_since_s, self._low_readings, self._low_effort = time_s, {}, Mean()
            self._low_effort.add(effort)
            self._low_readings[state] = self._low_readings.get(state, 0) + 1

    def _note_stillness(self, time_s: float, util_pct: float, reading: Reading) -> None:
        waits = self.state == "waiting"
        if waits:
            self._recent_waits.append(time_s)
        allocates = (reading.memory_used_bytes or 0) > (self._last.memory_used_bytes or inf) + ALLOCATION_BYTES
        idle = util_pct <= IDLE_PCT and not allocates and not self._worked_between(reading)
        if not idle or self.idle_since_s is None:
            self.idle_since_s = time_s if idle else None
        if not (idle or waits) or self._stirred(reading):
            self.quiet_since_s = None
            return
        if self.quiet_since_s is None:
            self.quiet_since_s, self._quiet_power_w = time_s, Mean()
        self._quiet_power_w.add(reading.power_w)

    def _worked_between(self, reading: Reading) -> bool:
        """Far apart, readings may all fall into gaps. The counters and the energy cover the time between them."""
        if self._step_s < MIN_PAUSE_S:
            return False
        mean_w = (reading.energy_j or 0) / self._step_s
        drew_more = reading.power_w is not None and mean_w > BLIP_SHARE * reading.power_w + BLIP_W
        return drew_more or max(reading.sm_active_pct or 0, reading.dram_pct or 0) > IDLE_PCT

    def _classify(self, util_pct: float, reading: Reading, limit_w: float | None) -> State:
        level_pct = self.level_pct
        if util_pct >= SPINNING_PCT and self._only_spins(reading, limit_w) and not self._stirred(reading):
            return "waiting"
        if util_pct <= IDLE_PCT or util_pct <= RESTING_SHARE * level_pct:
            return "resting"
        if util_pct >= LIGHT_SHARE * level_pct or level_pct < MIN_LEVEL_PCT:
            return "working"
        gapped = reading.util_samples_pct and max(reading.util_samples_pct) >= FULL_SHARE * level_pct
        return "working" if gapped else "light"  # gapped: full steps, and gaps between them

    def _only_spins(self, reading: Reading, limit_w: float | None) -> bool:
        bus_pct = reading.dram_pct if reading.memory_bus_pct is None else reading.memory_bus_pct
        if reading.power_w is None or (bus_pct or 0) > IDLE_PCT:
            return False
        if max(reading.tensor_pct or 0, reading.fp32_pct or 0, reading.fp64_pct or 0) > IDLE_PCT:
            return False
        share = WAITING_POWER_SHARE if bus_pct is None else QUIET_BUS_POWER_SHARE
        by_limit_w = SILENT_BUS_LIMIT_SHARE * limit_w if limit_w and bus_pct is not None and bus_pct < 0.5 else 0
        return reading.power_w <= max(share * self.working_power_w, self.waiting_ceiling_w, by_limit_w)

    def _stirred(self, reading: Reading) -> bool:
        power_w = reading.power_w or 0
        if power_w <= BLIP_SHARE * (self._last.power_w or inf) + BLIP_W:
            return False
        return self.quiet_since_s is None or power_w > BLIP_SHARE * (self._quiet_power_w.value or 0) + BLIP_W

    def _resume(self, start_s: float, time_s: float) -> None:
        self.low_since_s, readings = None, self._low_readings
        if time_s - start_s < MIN_PAUSE_S and "light" not in readings:
            return
        low, work = self._low_effort.value, self._work_effort.value
        kind = max(readings, key=readings.__getitem__)
        last = self.pauses[-1] if self.pauses else None
        stretch_s = start_s - self._stretch_began_s
        flicker_s = min(FLICKER_S, (time_s - start_s) / 2)
        if last and kind == last.kind == "light" and start_s - last.end_s <= flicker_s:  # a noisy evaluation
            self.pauses[-1] = last._replace(end_s=time_s)
        elif time_s - start_s < MIN_PAUSE_S or sum(readings.values()) < 2:
            return
        elif time_s - start_s <= MAX_PAUSE_S:
            least_s = MIN_WORK_S if self._last.util_samples_pct else MIN_LOGGED_WORK_S
            worked = stretch_s >= least_s and self.worked_s - self._worked_before_s >= MIN_WORK_SHARE * stretch_s
            rested = low is None or work is None or low <= RESTFUL_SHARE * work
            if (worked and rested) or (kind == "waiting" and self.worked_s):  # a wait before any step is start-up
                self.pauses.append(Pause(start_s, time_s, kind))
        self._stretch_began_s, self._worked_before_s, self._work_effort = time_s, self.worked_s, Mean()

    def waiting_share(self, since_s: float, readings: int) -> float:
        """Of that many readings, which began then."""
        return (len(self._recent_waits) - bisect_left(self._recent_waits, since_s)) / readings

    def is_pausing(self, time_s: float) -> bool:
        return self.low_since_s is not None and time_s - self.low_since_s >= MIN_PAUSE_S / 2
