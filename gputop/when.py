"""Parse times as people type them: 3h, 03:00, yesterday 03:00, 2026-01-31 03:00."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from typing import NamedTuple

from gputop.errors import usage_error

DAY_S = 86400
EXAMPLES = "3h, 90m, 1h30m, 2d, 03:00, 'yesterday 03:00', 2026-01-31 or '2026-01-31 03:00'"
_SECONDS_BY_UNIT_PATTERN = {
    "w(?:eeks?)?": 7 * DAY_S,
    "d(?:ays?)?": DAY_S,
    "h(?:ours?|rs?)?": 3600,
    "m(?:in(?:ute)?s?)?": 60,
    "s(?:ec(?:ond)?s?)?": 1,
}
# Such as "1h30m" or "2 days ago". It has one group for the number of each unit.
_DURATION = "-?" + "".join(rf"(?:(\d{{1,9}}(?:\.\d+)?) ?{unit} ?)?" for unit in _SECONDS_BY_UNIT_PATTERN) + "(?:ago)?"
_DAYS_BACK = {"today": 0, "yesterday": 1}
# A day, a time of day with an optional zone, or both.
_DAY_AND_TIME = (
    r"(?:(?P<word>today|yesterday)|(?P<date>\d{4}[-/]\d\d?[-/]\d\d?))?(?:(?:^|[ t])(?P<hour>\d\d?)"
    r"(?=:| ?[ap]\.?m)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)?(?: ?(?P<am_or_pm>[ap])\.?m\.?)?"
    r"(?: ?(?P<zone>z|utc|[+-](?:[01]\d|2[0-3]):?[0-5]\d))?)?"
)


class Clock(NamedTuple):
    """Gives the time that counts as "now" in a recording, and its time zone.

    Both are functions, so that the log is read to find them only if they are needed.
    """

    now_s: Callable[[], float]  # the Unix time from which "3h" counts back
    utc_offset_s: Callable[[float], int]  # at the given Unix time, since summer time changes it


class When(NamedTuple):
    """A parsed time: either a length of time ago, or a time of day with or without a day."""

    ago_s: float | None = None
    day: date | int | None = None  # a date, or a number of days before today; None for a time of day alone
    of_day_s: float = 0  # seconds since midnight
    utc_offset_s: int | None = None  # None unless a zone was typed

    @property
    def is_time_of_day(self) -> bool:
        """Whether this is a time such as 03:00, with no day."""
        return self.ago_s is None and self.day is None

    def unix_time_s(self, clock: Clock, after_s: float | None = None) -> float:
        """Return the Unix time that this means.

        A time of day with no day means its latest occurrence up to now or, given `after_s`, its first after that.
        """
        if self.ago_s is not None:
            return clock.now_s() - self.ago_s
        if isinstance(self.day, date):
            return self._time_on_day((self.day - date(1970, 1, 1)).days, clock)
        if self.day is not None:
            return self._time_on_day(self._day_of(clock.now_s(), clock) - self.day, clock)
        reference_s = clock.now_s() if after_s is None else after_s
        day = self._day_of(reference_s, clock)
        same_day_s = self._time_on_day(day, clock)
        if after_s is None:
            return same_day_s if same_day_s <= reference_s else self._time_on_day(day - 1, clock)
        return same_day_s if same_day_s > reference_s else self._time_on_day(day + 1, clock)

    def _offset_s(self, time_s: float, clock: Clock) -> int:
        """Return the UTC offset that was typed, or else the clock's at `time_s`."""
        return clock.utc_offset_s(time_s) if self.utc_offset_s is None else self.utc_offset_s

    def _day_of(self, time_s: float, clock: Clock) -> int:
        """Return the local day of a Unix time, counted from 1970-01-01."""
        return int((time_s + self._offset_s(time_s, clock)) // DAY_S)

    def _time_on_day(self, day: int, clock: Clock) -> float:
        """Return the Unix time of this time of day on a local day, which is counted from 1970-01-01."""
        local_s = day * DAY_S + self.of_day_s
        # The offset depends on the Unix time, which depends on the offset. A first guess is near enough to find it.
        guess_s = local_s - self._offset_s(local_s, clock)
        return local_s - self._offset_s(guess_s, clock)


def parse_when(text: str, flag: str) -> When:
    """Parse a typed time. If it is not one, raise a usage error that names `flag`."""
    words = " ".join(text.lower().split())
    if words == "now":
        return When(ago_s=0)
    match = re.fullmatch(_DURATION, words)
    if match and any(match.groups()):
        amounts = zip(match.groups(), _SECONDS_BY_UNIT_PATTERN.values())
        return When(ago_s=sum(float(amount) * unit_s for amount, unit_s in amounts if amount))
    match = re.fullmatch(_DAY_AND_TIME, words)
    if not words or not match:
        hint = f"It needs a unit, as in {words}h, or minutes, as in 03:00" if words.isdigit() else f"Write {EXAMPLES}"
        raise usage_error(f"{flag} {text!r:.60} is not a time. {hint}.")
    try:
        day = date(*map(int, re.split("[-/]", match["date"]))) if match["date"] else _DAYS_BACK.get(match["word"])
        return When(None, day, _seconds_since_midnight(match), _zone_offset_s(match["zone"]))
    except ValueError as error:
        raise usage_error(f"{flag} {text!r:.60} is not a time: {error}.") from None


def _seconds_since_midnight(match: re.Match[str]) -> float:
    """Return the time of day in a match of `_DAY_AND_TIME`. Raise ValueError if a part of it is out of range."""
    hour, minute, second = int(match["hour"] or 0), int(match["minute"] or 0), float(match["second"] or 0)
    if match["am_or_pm"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, the hour must be in 1..12")
        hour %= 12
        if match["am_or_pm"] == "p":
            hour += 12
    time(hour, minute, int(second))  # its error names the part that is out of range
    return hour * 3600 + minute * 60 + second


def _zone_offset_s(zone: str | None) -> int | None:
    """Return the UTC offset of a zone such as "z", "utc", "+0530" or "-08:00", or None if there is no zone."""
    if zone is None:
        return None
    if zone in ("z", "utc"):
        return 0
    offset_s = int(zone[1:3]) * 3600 + int(zone[-2:]) * 60
    return -offset_s if zone.startswith("-") else offset_s


def local_time(time_s: float, utc_offset_s: int) -> datetime:
    """Return a Unix time as a datetime in the zone with this offset."""
    return datetime.fromtimestamp(time_s, timezone(timedelta(seconds=utc_offset_s)))


def date_and_time(time_s: float, utc_offset_s: int) -> str:
    """Return a Unix time as local "2026-01-31 03:00:00", a form that --since and --at accept."""
    return f"{datetime(1970, 1, 1) + timedelta(seconds=time_s + utc_offset_s):%Y-%m-%d %H:%M:%S}"
