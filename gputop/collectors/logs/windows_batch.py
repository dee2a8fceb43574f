"""Tidy the output of a Windows batch file, which echoes its commands and prints the date and the time apart."""

import re

_PROMPT = r"(?:PS )?[A-Za-z]:\\[^<>|\n]{0,260}>.*"
_DATE = r"(?:[^\W\d]{2,9}\.? )?(\d{1,4}[-./]\d\d?[-./]\d{2,4})(?: [^\W\d]{1,9})?"  # with a weekday in any language
_TIME = r"(\d\d?:\d\d)(:\d\d(?:[.,]\d+)?)?( ?[AaPp][Mm])?"
_PROMPT_LINE, _DATE_LINE, _TIME_LINE = map(re.compile, (_PROMPT, _DATE, _TIME))
BATCH_OUTPUT = re.compile(rf"(?m)^ *(?:{_PROMPT}|{_DATE}|\d\d?:\d\d(?: [AP]M)?) *$")


class BatchOutput:
    """Rewrites such a log's lines during one pass, and keeps their number."""

    def __init__(self, first_lines: list[str]) -> None:
        texts = [line.strip() for line in first_lines]
        clock_lines = [text for text in texts if _DATE_LINE.fullmatch(text) or _TIME_LINE.fullmatch(text)]
        self._is_date_second = [":" in text for text in clock_lines[:2]] == [True, False]
        self._date = self._time = ""  # printed since the last line of any other kind

    def tidy(self, line: str) -> str:
        """Blank an echoed command, and join what `date /T` and `time /T` print, in either order, into one line."""
        text = line.strip()
        if not text or _PROMPT_LINE.fullmatch(text):
            return ""
        if date := _DATE_LINE.fullmatch(text):
            self._date = date[1]
        elif time := _TIME_LINE.fullmatch(text):
            self._time = f"{time[1]}{time[2] or ':00'}{time[3] or ''}"
        else:
            self._date = self._time = ""
            return line
        is_complete = self._time and (self._date or not self._is_date_second)
        return f"{self._date} {self._time}".strip() if is_complete else ""
