"""The result of one of doctor's checks."""

from typing import Literal, NamedTuple

Status = Literal["ok", "note", "warning", "error"]


class Check(NamedTuple):
    """One line of doctor's output. The field names are also the JSON's keys."""

    topic: str
    status: Status
    detail: str
