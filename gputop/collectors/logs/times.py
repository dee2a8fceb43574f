"""Parse dates and times as tools, shells and spreadsheets write them."""

import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import cached_property
from itertools import pairwise
from operator import add, itemgetter
from typing import NamedTuple

from gputop.collectors.logs.cells import BoundedCache
from gputop.collectors.logs.lines import Diagnostics, batches
from gputop.errors import GputopError
from gputop.recording.source import Source

DAY_S = 86400
LATEST_S = 2**36
_SPREADSHEET_DAY_RANGE = (36526, 73051)  # the years 2000 to 2099, as a spreadsheet counts days
_SPREADSHEET_DAY_OF_1970 = 25569
FIRST_LOGS_S = 40 * 365 * DAY_S  # about 2010. 05/05/26 is not of the year 2005
_MAX_CHARS = 64
_MAX_DATES = 2000
_YEAR_FIRST = re.compile(r"\s*\d{4}[-./]\d\d?[-./]")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_TIME = re.compile(r"(.*?)(?<!\d)(\d\d?):(\d\d)(?::(\d\d))?([.,]\d+)?(?![\d:])(.*)")
_COMPACT = re.compile(r"((?:19|20)\d{6})[-_T ]?(\d\d)(\d\d)(\d\d(?:\.\d+)?Z?)")
_NO_COLONS = re.compile(r"(\d{4}[-./]\d+[-./]\d+)[-_T ](\d\d?)[-._](\d\d)[-._](\d\d(?:[.,]\d+)?)")
_AFTER_TIME = re.compile(r" ?(?:([ap])\.?m\b\.?)? ?(?:z\b|(?:utc|gmt)?([-+])(\d\d?):?(\d\d)?\b)?(.*)", re.IGNORECASE)
_NO_DATE_IN = re.compile(
    r"(?i:\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|\bat\b|(?<=\d)(?:t|st|nd|rd|th)\b)|\bUTC\b|[年月日년월일]"
)
_ZONE_NAME = re.compile(r"\b(?!OCT|SEPT)[A-Z]{2,4}[TK]\b")
_YEAR_LAST = re.compile(r"(?<![\d./-])(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?![\d./-])")
_EPOCH = re.compile(r"1\d{9}(?:\.\d+|\d{3}|\d{9})?")
_UP_TO_SECONDS = re.compile(r"[^:]*:\d\d:")
_SECONDS = re.compile(r"(?::[0-5]\d(?:\.\d+)?)+")
_ORDERS = {"mdy": (2, 0, 1), "dmy": (2, 1, 0), "ymd": (0, 1, 2)}
_ORDER_NAMES = {"mdy": "month/day/year", "dmy": "day/month/year", "ymd": "year/month/day"}


def _day_s(year: int, month: int, day: int) -> int:
    """Return the Unix time at which a date begins in UTC, or raise ValueError. A two-digit year is after 2000."""
    if year < 100:
        year += 2000
    seconds = (date(year, month, day) - date(1970, 1, 1)).days * DAY_S
    if not 0 <= seconds < LATEST_S:
        raise ValueError(year)
    return seconds


class TimeParts(NamedTuple):
    """A cell's time of day and zone, and the rest of its text, which is the date if it has one."""

    date_text: str
    time_of_day_s: int | None  # None if the numbers are no valid time of day
    fraction_s: float
    utc_offset_s: int | None
    minutes_and_seconds_s: float | None  # the other meaning of a form such as 34:56.7


def _split_time(cell: str) -> TimeParts:
    """Find a time such as `3:04:05.6 PM +01:00` in a cell, or raise ValueError."""
    time = _TIME.fullmatch(cell)
    suffix = _AFTER_TIME.fullmatch(time[6]) if time else None
    if not time or not suffix:
        raise ValueError(cell)
    text_before, hours, minutes, seconds, decimals, _ = time.groups()
    am_or_pm, offset_sign, offset_hours, offset_minutes, text_after = suffix.groups()
    hour, minute, second = int(hours), int(minutes), int(seconds or 0)
    fraction_s = float("0." + decimals[1:]) if decimals else 0
    minutes_and_seconds_s = hour * 60 + minute + fraction_s if decimals and not seconds else None
    if am_or_pm:
        hour = hour % 12 + (12 if am_or_pm.lower() == "p" else 0)
    offset_s = None
    if offset_sign:
        offset_s = int(offset_sign + "1") * (int(offset_hours) * 3600 + int(offset_minutes or 0) * 60)
    is_valid = hour <= 23 and minute <= 59 and second <= 60 and abs(offset_s or 0) <= 15 * 3600
    time_of_day_s = hour * 3600 + minute * 60 + second if is_valid else None
    return TimeParts(f"{text_before} {text_after}", time_of_day_s, fraction_s, offset_s, minutes_and_seconds_s)


class TimeParser:
    """Parses one log's times into Unix seconds. A time with no zone is read as UTC, so screens show it unchanged."""

    def __init__(self, source: Source, stated_order: str | None = None) -> None:
        self._source, self._stated_order = source, stated_order
        self.order_unknown = False  # true if nothing shows whether the day or the month comes first
        self._days, self._minutes = BoundedCache(self._date_s), BoundedCache(self._minute_s)
        self._counts_days = False  # whether numbers are a spreadsheet's count of days
        self._has_dates = self._has_year_first = False  # true if most of the log's first times are so
        self.utc_offset_s: int | None = None  # of the first time that has one
        self.wrap_s: int | None = None  # where there is no date, the clock starts again after this long
        self.notes: dict[str, str] = {}

    def read(self, cell: str) -> float | None:
        """Return the time in a cell, or None if the cell is not a time."""
        try:
            time_s = self._read(cell.strip()) if len(cell) <= _MAX_CHARS else None
        except (ValueError, OverflowError):
            return None
        return None if self._has_dates and (time_s or 0) < FIRST_LOGS_S else time_s

    def read_all(self, cells: Sequence[str]) -> list[float | None]:
        """Return the time in each cell of a column.

        If every cell ends with its seconds, as nvidia-smi's do, the part before them is parsed once for each minute.
        """
        seconds_start = cells[0].rfind(":") + 1
        seconds = list(map(itemgetter(slice(seconds_start, None)), cells))
        if seconds_start > 1 and _SECONDS.fullmatch(":" + ":".join(seconds)):
            with suppress(TypeError, ValueError):  # a cell of another form, which the slow way below handles
                minute_texts = map(itemgetter(slice(seconds_start)), cells)
                return list(map(add, map(self._minutes.__getitem__, minute_texts), map(float, seconds)))
        return list(map(BoundedCache(self.read).__getitem__, cells))

    def read_line(self, line: str) -> float | None:
        """Return the time in a line such as `date` prints, which dashes or the like may frame. Else return None."""
        text = line.strip(' \t#=-*[]|,;:"')
        return self.read(text) if text.count(":") >= 2 or _EPOCH.fullmatch(text) else None

    def learn_form(self, cells: Sequence[str]) -> None:
        """Learn how the log writes its times from its first cells, so that the rest of a torn time is not read as one.

        In a log with dates, `3.118` and `3:01:24` are what is left of a time whose beginning was overwritten.
        """
        self._has_year_first = sum(bool(_YEAR_FIRST.match(cell)) for cell in cells) > len(cells) / 2
        self._detect_day_counts(cells)
        dated_count = sum((self.read(cell) or 0) >= FIRST_LOGS_S for cell in cells)
        if dated_count > len(cells) / 2:
            self._has_dates, self.wrap_s = True, None
            self.notes.pop("wrap", None)

    def _detect_day_counts(self, cells: Sequence[str]) -> None:
        """Decide from the first cells whether numeric times are a spreadsheet's count of days, instead of seconds.

        Such a count lies in the range of this century's days, and grows by tiny steps.
        """
        numbers = [number for cell in cells if ":" not in cell and (number := self.read(cell))]
        steps = [later - earlier for earlier, later in pairwise(numbers) if later > earlier]
        if steps and _SPREADSHEET_DAY_RANGE[0] <= min(numbers) <= max(numbers) < _SPREADSHEET_DAY_RANGE[1]:
            self._counts_days = statistics.median(steps) < 0.01
        if self._counts_days:
            self.notes["serial"] = f"Times such as {numbers[0]} are read as a spreadsheet's count of days."

    def _minute_s(self, start: str) -> float | None:
        """Return the time at which a minute begins, given a time's text up to the colon before its seconds."""
        return self.read(start + "00") if _UP_TO_SECONDS.fullmatch(start) else None

    def _read(self, cell: str) -> float:
        """Return the time in a cell in seconds, or raise ValueError.

        It is Unix time if the cell has a date. Otherwise it counts from the start of the day or the hour, and `wrap_s`
        is set to that period.
        """
        if ":" not in cell:
            compact = _COMPACT.fullmatch(cell) or _NO_COLONS.fullmatch(cell)
            if not compact:
                return self._number_s(float(cell.replace(",", ".")))
            cell = compact.expand(r"\1 \2:\3:\4")
        parts = _split_time(cell)
        day_s: int | None = self._days[parts.date_text]
        if day_s is None and self._has_dates:
            raise ValueError(cell)
        if day_s is None and parts.minutes_and_seconds_s is not None:
            if self.wrap_s == DAY_S:  # the other times have their hours
                raise ValueError(cell)
            self.wrap_s = 3600
            self.notes["wrap"] = (
                "A spreadsheet has left only minutes and seconds of the times, so the date and hour are unknown, and "
                "so is any gap of an hour."
            )
            return parts.minutes_and_seconds_s
        if parts.time_of_day_s is None:
            raise ValueError(cell)
        if day_s is None:
            self.wrap_s = DAY_S
            self.notes["wrap"] = "The log's times have no date, so a gap of a day or more does not show."
            return parts.time_of_day_s + parts.fraction_s
        if self.utc_offset_s is None:
            self.utc_offset_s = parts.utc_offset_s
        return max(day_s + parts.time_of_day_s + parts.fraction_s - (parts.utc_offset_s or 0), 0)

    def _number_s(self, number: float) -> float:
        """Turn a numeric time into seconds. Its size shows whether it counts seconds, ms, µs or ns."""
        if self._counts_days:
            number = (number - _SPREADSHEET_DAY_OF_1970) * DAY_S
        for per_second in (1, 1e3, 1e6, 1e9):
            if 0 <= number / per_second < LATEST_S:
                return number / per_second
        raise ValueError(number)

    def _date_s(self, text: str) -> int | None:
        """Return the Unix time at which the date in this text begins, or None if the text has no date.

        Raise ValueError if the text is something else.
        """
        words = re.findall(r"\d+|[^\W\d_]+", _ZONE_NAME.sub(" ", _NO_DATE_IN.sub(" ", text)).lower())
        numbers = [int(word) for word in words if word.isdecimal()]
        month_names = [word for word in words if not word.isdecimal()]
        match month_names, numbers:
            case [], []:
                return None
            case [], [digits] if len(words[0]) == 8:
                return _day_s(digits // 10000, digits // 100 % 100, digits % 100)
            case [], [year, month, day] if year > 31:
                return _day_s(year, month, day)
            case [], [_, _, _] if not self._has_year_first:
                return _day_s(*(numbers[position] for position in self._order))
            case [name], [day]:  # as `ts` and syslog write it
                day_s = _most_recent_day_s(_MONTHS.index(name[:3]) + 1, day)
                self.notes["year"] = "The log's dates have no year, so each is taken to be the most recent one."
                return day_s
            case [name], [day, year]:
                day, year = (year, day) if day > 31 else (day, year)
                return _day_s(year, _MONTHS.index(name[:3]) + 1, day)
        raise ValueError(text)

    @cached_property
    def _order(self) -> tuple[int, int, int]:
        """The positions of the year, the month and the day in dates such as 01/02/2026.

        --date-order decides if it is given. Otherwise the order is the one that makes the most of the file's dates
        valid, with recent and then consecutive dates preferred. If orders that give different dates remain, the log is
        refused or gets a note.
        """
        dates = self._written_dates()
        if not dates:
            return _ORDERS[self._stated_order or "mdy"]
        example = "{0}{1}{2}{1}{3}".format(*dates[0])
        days_by_order = {name: _days_in(dates, order) for name, order in _ORDERS.items()}
        if self._stated_order:
            if not days_by_order[self._stated_order]:
                problem = f"{example}, in {self._source.name}, is not a date in the order {self._stated_order}."
                raise GputopError("ambiguous-date", f"{problem} Give another --date-order, or none.")
            return _ORDERS[self._stated_order]
        _, separator, _, _ = dates[0]
        if separator == "." and (days_by_order["dmy"] or days_by_order["ymd"]):  # nobody puts the month first with dots
            del days_by_order["mdy"]
        possible = _likeliest_orders(days_by_order)
        if len({tuple(days_s) for days_s in possible.values()}) > 1:
            self._handle_ambiguous_order(
                example, list(possible), has_one_day=all(len(days_s) == 1 for days_s in possible.values())
            )
        return _ORDERS[next(iter(possible))]

    def _written_dates(self) -> list[tuple[str, ...]]:
        """Return the file's distinct dates with the year last, each as its first number, its separator and the rest."""
        dates: dict[tuple[str, ...], None] = {}
        for batch in batches(self._source, Diagnostics(self._source.name), wait=False):
            dates |= dict.fromkeys(_YEAR_LAST.findall("\n".join(line for line in batch.lines if ":" in line)))
            if len(dates) > _MAX_DATES:
                break
        return list(dates)

    def _handle_ambiguous_order(self, example: str, orders: Sequence[str], has_one_day: bool) -> None:
        """Handle dates whose order is ambiguous. Refuse a log of several days, since all its durations depend on it.

        A log within one day is read, with a note that its date is unknown.
        """
        meanings = " or ".join(_ORDER_NAMES[name] for name in orders)
        flags = " or ".join(f"--date-order {name}" for name in orders)
        problem = f"Nothing in {self._source.name} shows whether {example} is {meanings}"
        if not has_one_day:
            raise GputopError("ambiguous-date", f"{problem}, and its length depends on that. Give {flags}.")
        self.order_unknown = True
        self.notes["order"] = f"Nothing in the log shows whether {example} is {meanings}. For its date, give {flags}."


def _most_recent_day_s(month: int, day: int) -> int:
    """Return the start of the most recent date with this month and day. In some time zone it is already tomorrow."""
    tomorrow = date.today() + timedelta(days=1)
    is_still_to_come = (month, day) > (tomorrow.month, tomorrow.day)
    return _day_s(tomorrow.year - 1 if is_still_to_come else tomorrow.year, month, day)


def _likeliest_orders(days_by_order: dict[str, list[int]]) -> dict[str, list[int]]:
    """Keep the date orders that make the most dates valid. Of those, prefer recent dates, and then consecutive ones."""
    most_days = max(map(len, days_by_order.values()))
    valid = {order: days_s for order, days_s in days_by_order.items() if len(days_s) == most_days}
    recent = {order: days_s for order, days_s in valid.items() if min(days_s, default=0) >= FIRST_LOGS_S} or valid
    return {order: days_s for order, days_s in recent.items() if _are_in_a_row(days_s)} or recent


def _days_in(dates: Sequence[tuple[str, ...]], order: tuple[int, int, int]) -> list[int]:
    """Return the start of each date that is valid in that order."""
    days_s = []
    for first, _, *others in dates:
        with suppress(ValueError):
            days_s.append(_day_s(*(int([first, *others][position]) for position in order)))
    return days_s


def _are_in_a_row(days_s: Sequence[int]) -> bool:
    """Return whether these are two or more consecutive days."""
    distinct = set(days_s)
    return len(distinct) > 1 and max(distinct) - min(distinct) == DAY_S * (len(distinct) - 1)
