"""What every file of samples offers, whatever its format."""

import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, cast

from gputop.errors import GputopError
from gputop.samples import Origin, Sample

MAX_LINE_BYTES = 8 * 2**20
HOSTS_NAMED = 6  # in a message
GZIP_MAGIC = b"\x1f\x8b"


class LogHints(NamedTuple):
    """What the user supplies where a log does not."""

    columns: Sequence[str] = ()
    gpu_name: str | None = None
    interval_s: float | None = None
    host: str | None = None  # of several
    date_order: str | None = None  # dmy, mdy or ymd
    duration_s: float | None = None  # how much of an endless pipe is wanted


class PartialNote(str):
    """A note which says that some of the input was not judged, so that a check must not pass."""


class Recording(Protocol):
    origin: Origin
    notes: list[str]  # what was skipped or assumed; complete once `samples` has run to its end

    def samples(self, after_s: float = -1) -> Iterator[Sample]: ...

    def end_s(self) -> float:
        """The time of the last sample."""

    def read_share(self) -> float | None:
        """How far the latest `samples` has come, from 0 to 1 by bytes on disk. None where the size is unknown."""


def unknown_interval(what: str) -> GputopError:
    problem = f"This log has no timestamps, and {what} needs the time between its readings."
    return GputopError("unknown-interval", f"{problem} Give --interval S.")


def unknown_date_order(what: str) -> GputopError:
    problem = f"This log does not show whether its dates begin with the day or the month, and {what} needs the date."
    return GputopError("ambiguous-date", f"{problem} Give --date-order dmy or --date-order mdy.")


def host_listing(names: Sequence[str]) -> str:
    return ", ".join(names[:HOSTS_NAMED]) + f" and {len(names) - HOSTS_NAMED} more" * (len(names) > HOSTS_NAMED)


def no_such_host(name: str | None, known: Sequence[str]) -> GputopError:
    listing = host_listing(known) or "no named host"
    return GputopError("no-such-host", f"Nothing was read of a host called {name!r}. The recording has {listing}.")


def open_bytes(path: Path) -> BinaryIO:
    try:
        if path.exists() and not path.is_file():
            raise GputopError("bad-file", f"{path} is a folder or a pipe. Give a file.")
        with path.open("rb") as file:
            gzipped = file.read(2) == GZIP_MAGIC
        return cast(BinaryIO, gzip.open(path) if gzipped else path.open("rb"))
    except OSError as error:
        raise GputopError("cannot-read", f"Cannot read {path}: {error.strerror}.") from None
