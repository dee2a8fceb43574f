"""Times as people type them: 3h, 03:00, yesterday 03:00, 2026-01-31 03:00."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from typing import NamedTuple

from gputop.errors import GputopError

DAY_S = 86400
EXAMPLES = "3h, 90m, 1h30m, 2d, 03:00, 'yesterday 03:00', 2026-01-31 or '2026-01-31 03:00'"
_UNITS_S = {"w(?:eeks?)?": 7 * DAY_S, "d(?:ays?)?": DAY_S, "h(?:ours?|rs?)?": 3600, "m(?:in(?:ute)?s?)?": 60}
_UNITS_S["s(?:ec(?:ond)?s?)?"] = 1
_DURATION = "-?" + "".join(rf"(?:(\d{{1,9}}(?:\.\d+)?) ?{unit} ?)?" for unit in _UNITS_S) + "(?:ago)?"
_DAYS_BACK = {"today": 0, "yesterday": 1}
_MOMENT = (
    r"(?:(?P<word>today|yesterday)|(?P<date>\d{4}[-/]\d\d?[-/]\d\d?))?(?:(?:^|[ t])(?P<hour>\d\d?)"
    r"(?=:| ?[ap]\.?m)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?)?(?: ?(?P<half>[ap])\.?m\.?)?"
    r"(?: ?(?P<zone>z|utc|[+-](?:[01]\d|2[0-3]):?[0-5]\d))?)?"
)


class Clock(NamedTuple):
    """A recording's own. Both parts are asked only if need be, since a log has to be read to answer."""

    now_s: Callable[[], float]  # what durations count back from
    utc_offset_s: Callable[[float], int]  # as it was at that time: summer time comes and goes


class When(NamedTuple):
    ago_s: float | None = None
    day: date | int | None = None  # a date, or so many days before today; None for a time of day alone
    of_day_s: float = 0
    utc_offset_s: int | None = None

    @property
    def recurs(self) -> bool:
        return self.ago_s is None and self.day is None

    def moment_s(self, clock: Clock, after_s: float | None = None) -> float:
        """A time of day alone is the most recent one, or else the first after `after_s`."""
        if self.ago_s is not None:
            return clock.now_s() - self.ago_s
        if isinstance(self.day, date):
            return self._on((self.day - date(1970, 1, 1)).days * DAY_S, clock)
        from_s = after_s if self.recurs and after_s is not None else clock.now_s()
        today_s = (from_s + self._offset_s(from_s, clock)) // DAY_S * DAY_S
        moment_s = self._on(today_s - (self.day or 0) * DAY_S, clock)
        if not self.recurs:
            return moment_s
        if after_s is None:
            return moment_s if moment_s <= from_s else self._on(today_s - DAY_S, clock)
        return moment_s if moment_s > from_s else self._on(today_s + DAY_S, clock)

    def _offset_s(self, time_s: float, clock: Clock) -> int:
        return clock.utc_offset_s(time_s) if self.utc_offset_s is None else self.utc_offset_s

    def _on(self, midnight_s: float, clock: Clock) -> float:
        """The offset depends on the moment, and the moment on the offset: the second try settles it."""
        local_s = midnight_s + self.of_day_s
        return local_s - self._offset_s(local_s - self._offset_s(local_s, clock), clock)


def parse_when(text: str, flag: str) -> When:
    words = " ".join(text.lower().split())
    if words == "now":
        return When(ago_s=0)
    if (found := re.fullmatch(_DURATION, words)) and any(found.groups()):
        return When(ago_s=sum(float(n) * unit_s for n, unit_s in zip(found.groups(), _UNITS_S.values()) if n))
    if not words or not (found := re.fullmatch(_MOMENT, words)):
        hint = f"It needs a unit, as in {words}h, or minutes, as in 03:00" if words.isdigit() else f"Write {EXAMPLES}"
        raise GputopError("usage", f"{flag} {text!r:.60} is not a time. {hint}.")
    try:
        day = date(*map(int, re.split("[-/]", found["date"]))) if found["date"] else _DAYS_BACK.get(found["word"])
        return When(None, day, _of_day_s(found), _zone_s(found["zone"]))
    except ValueError as error:
        raise GputopError("usage", f"{flag} {text!r:.60} is not a time: {error}.") from None


def _of_day_s(found: re.Match[str]) -> float:
    hour, minute, second = int(found["hour"] or 0), int(found["minute"] or 0), float(found["second"] or 0)
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with am or pm, the hour must be in 1..12")
        hour = hour % 12 + 12 * (found["half"] == "p")
    time(hour, minute, int(second))  # raises, naming the part that is out of range
    return hour * 3600 + minute * 60 + second


def _zone_s(zone: str | None) -> int | None:
    if zone is None or zone.isalpha():
        return None if zone is None else 0
    return int(zone[0] + "1") * (int(zone[1:3]) * 3600 + int(zone[-2:]) * 60)


def local_time(time_s: float, utc_offset_s: int) -> datetime:
    return datetime.fromtimestamp(time_s, timezone(timedelta(seconds=utc_offset_s)))


def date_and_time(time_s: float, utc_offset_s: int) -> str:
    """As --since and --at take it."""
    return f"{datetime(1970, 1, 1) + timedelta(seconds=time_s + utc_offset_s):%Y-%m-%d %H:%M:%S}"
