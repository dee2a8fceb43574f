"""Dates and times in the spellings of tools, shells and spreadsheets."""

import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, timedelta
from functools import cached_property
from itertools import pairwise
from operator import add, itemgetter

from gputop.collectors.logs.cells import Memo
from gputop.collectors.logs.lines import Ledger, batches
from gputop.errors import GputopError
from gputop.recording.source import Source

DAY_S = 86400
LATEST_S = 2**36
_SERIAL_DAYS = (36526, 73051)  # the years 2000 to 2099, as a spreadsheet counts days
_SERIAL_1970 = 25569
_FIRST_LOGS_S = 40 * 365 * DAY_S  # about 2010. 05/05/26 is not of the year 2005
_MAX_CHARS = 64
_MAX_DATES = 2000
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
    seconds = (date(year + 2000 * (year < 100), month, day) - date(1970, 1, 1)).days * DAY_S
    if not 0 <= seconds < LATEST_S:
        raise ValueError(year)
    return seconds


class Times:
    """One log's times, in seconds. One with no zone is taken as UTC, so that the screens show the log's own clock."""

    def __init__(self, source: Source, stated_order: str | None = None) -> None:
        self._source, self._stated_order = source, stated_order
        self.order_unknown = False  # whether the day or the month comes first in its one date
        self._days, self._minutes = Memo(self._date_s), Memo(self._minute_s)
        self._is_serial = False
        self.utc_offset_s: int | None = None  # of the first time that has one
        self.wrap_s: int | None = None  # where there is no date, the clock starts again after this long
        self.notes: dict[str, str] = {}

    def read(self, cell: str) -> float | None:
        try:
            return self._read(cell.strip()) if len(cell) <= _MAX_CHARS else None
        except (ValueError, OverflowError):
            return None

    def read_all(self, cells: Sequence[str]) -> list[float | None]:
        """Times that end in their seconds, as nvidia-smi's do, are parsed once a minute."""
        cut = cells[0].rfind(":")
        seconds = list(map(itemgetter(slice(cut + 1, None)), cells))
        if cut > 0 and _SECONDS.fullmatch(":" + ":".join(seconds)):
            with suppress(TypeError, ValueError):
                minutes = map(self._minutes.__getitem__, map(itemgetter(slice(cut + 1)), cells))
                return list(map(add, minutes, map(float, seconds)))
        return list(map(Memo(self.read).__getitem__, cells))

    def read_line(self, line: str) -> float | None:
        """A line such as `date` prints, perhaps with a frame around it."""
        text = line.strip(' \t#=-*[]|,;:"')
        return self.read(text) if text.count(":") >= 2 or _EPOCH.fullmatch(text) else None

    def survey(self, cells: Sequence[str]) -> None:
        """Numbers are seconds, unless they have the size and the tiny steps of a spreadsheet's days."""
        numbers = [number for cell in cells if ":" not in cell and (number := self.read(cell))]
        steps = [later - earlier for earlier, later in pairwise(numbers) if later > earlier]
        if steps and _SERIAL_DAYS[0] <= min(numbers) <= max(numbers) < _SERIAL_DAYS[1]:
            self._is_serial = statistics.median(steps) < 0.01
        if self._is_serial:
            self.notes["serial"] = f"Times such as {numbers[0]} are read as a spreadsheet's count of days."

    def _minute_s(self, start: str) -> float | None:
        return self.read(start + "00") if _UP_TO_SECONDS.fullmatch(start) else None

    def _read(self, cell: str) -> float:
        if ":" not in cell:
            compact = _COMPACT.fullmatch(cell) or _NO_COLONS.fullmatch(cell)
            if not compact:
                return self._number_s(float(cell.replace(",", ".")))
            cell = compact.expand(r"\1 \2:\3:\4")
        found = _TIME.fullmatch(cell)
        after = found and _AFTER_TIME.fullmatch(found[6])
        if not (found and after):
            raise ValueError(cell)
        hour, minute, second = int(found[2]), int(found[3]), int(found[4] or 0)
        fraction_s = float("0." + found[5][1:]) if found[5] else 0
        day_s: int | None = self._days[found[1] + " " + after[5]]
        if day_s is None and found[5] and not found[4]:
            self.wrap_s = 3600
            self.notes["wrap"] = (
                "A spreadsheet has left only minutes and seconds of the times, so the date and hour are unknown, and "
                "so is any gap of an hour."
            )
            return hour * 60 + minute + fraction_s
        if after[1]:
            hour = hour % 12 + 12 * (after[1].lower() == "p")
        offset_s = int(after[2] + "1") * (int(after[3]) * 3600 + int(after[4] or 0) * 60) if after[2] else 0
        if hour > 23 or minute > 59 or second > 60 or abs(offset_s) > 15 * 3600:
            raise ValueError(cell)
        if day_s is None:
            self.wrap_s, day_s, offset_s = DAY_S, 0, 0
            self.notes["wrap"] = "The log's times have no date, so a gap of a day or more does not show."
        elif after[2] and self.utc_offset_s is None:
            self.utc_offset_s = offset_s
        return max(day_s + hour * 3600 + minute * 60 + second + fraction_s - offset_s, 0)

    def _number_s(self, number: float) -> float:
        if self._is_serial:
            number = (number - _SERIAL_1970) * DAY_S
        for per_second in (1, 1e3, 1e6, 1e9):
            if 0 <= number / per_second < LATEST_S:
                return number / per_second
        raise ValueError(number)

    def _date_s(self, text: str) -> int | None:
        """None if there is no date."""
        words = re.findall(r"\d+|[^\W\d_]+", _ZONE_NAME.sub(" ", _NO_DATE_IN.sub(" ", text)).lower())
        numbers = [int(word) for word in words if word.isdecimal()]
        match [word for word in words if not word.isdecimal()], numbers:
            case [], []:
                return None
            case [], [digits] if len(words[0]) == 8:
                return _day_s(digits // 10000, digits // 100 % 100, digits % 100)
            case [], [year, month, day] if year > 31:
                return _day_s(year, month, day)
            case [], [_, _, _]:
                return _day_s(*(numbers[position] for position in self._order))
            case [name], [day]:  # as `ts` and syslog write it
                month, soon = _MONTHS.index(name[:3]) + 1, date.today() + timedelta(days=1)  # in any zone
                day_s = _day_s(soon.year - ((month, day) > (soon.month, soon.day)), month, day)
                self.notes["year"] = "The log's dates have no year, so each is taken to be the most recent one."
                return day_s
            case [name], [day, year]:
                day, year = (year, day) if day > 31 else (day, year)
                return _day_s(year, _MONTHS.index(name[:3]) + 1, day)
        raise ValueError(text)

    @cached_property
    def _order(self) -> tuple[int, int, int]:
        """Return the places of the year, the month and the day in dates such as 01/02/2026.

        The file settles that if most of its dates are valid in only one order, or are days in a row in only one.
        """
        dates = self._written_dates()
        if not dates:
            return _ORDERS[self._stated_order or "mdy"]
        example = "{0}{1}{2}{1}{3}".format(*dates[0])
        readings = {name: _days_in(dates, order) for name, order in _ORDERS.items()}
        if self._stated_order:
            if not readings[self._stated_order]:
                problem = f"{example}, in {self._source.name}, is not a date in the order {self._stated_order}."
                raise GputopError("ambiguous-date", f"{problem} Give another --date-order, or none.")
            return _ORDERS[self._stated_order]
        if dates[0][1] == "." and (readings["dmy"] or readings["ymd"]):  # nobody puts the month first with dots
            del readings["mdy"]
        most = max(map(len, readings.values()))
        valid = {name: days_s for name, days_s in readings.items() if len(days_s) == most}
        recent = {name: days_s for name, days_s in valid.items() if min(days_s, default=0) >= _FIRST_LOGS_S} or valid
        possible = {name: days_s for name, days_s in recent.items() if _are_in_a_row(days_s)} or recent
        if len({tuple(days_s) for days_s in possible.values()}) > 1:
            self._withhold_dates(example, list(possible), has_one_day=most == 1)
        return _ORDERS[next(iter(possible))]

    def _written_dates(self) -> list[tuple[str, ...]]:
        """Return the file's distinct dates with the year last, each as its first number, its separator and the rest."""
        dates: dict[tuple[str, ...], None] = {}
        for batch in batches(self._source, Ledger(self._source.name), wait=False):
            dates |= dict.fromkeys(_YEAR_LAST.findall("\n".join(line for line in batch.lines if ":" in line)))
            if len(dates) > _MAX_DATES:
                break
        return list(dates)

    def _withhold_dates(self, example: str, orders: Sequence[str], has_one_day: bool) -> None:
        """Within one day only the date depends on the order. Over several, so does every duration."""
        meanings = " or ".join(_ORDER_NAMES[name] for name in orders)
        flags = " or ".join(f"--date-order {name}" for name in orders)
        problem = f"Nothing in {self._source.name} shows whether {example} is {meanings}"
        if not has_one_day:
            raise GputopError("ambiguous-date", f"{problem}, and its length depends on that. Give {flags}.")
        self.order_unknown = True
        self.notes["order"] = f"Nothing in the log shows whether {example} is {meanings}. For its date, give {flags}."


def _days_in(dates: Sequence[tuple[str, ...]], order: tuple[int, int, int]) -> list[int]:
    """Return the start of each date that is valid in that order."""
    days_s = []
    for first, _, *others in dates:
        with suppress(ValueError):
            days_s.append(_day_s(*(int([first, *others][position]) for position in order)))
    return days_s


def _are_in_a_row(days_s: Sequence[int]) -> bool:
    distinct = set(days_s)
    return len(distinct) > 1 and max(distinct) - min(distinct) == DAY_S * (len(distinct) - 1)
