"""What every file of samples offers, whatever its format."""

import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, cast

from gputop.errors import GputopError
from gputop.samples import Origin, Sample

TICK_S = 0.001  # the precision of a sample's time
MAX_LINE_BYTES = 8 * 2**20
HOSTS_NAMED = 6  # in a message
GZIP_MAGIC = b"\x1f\x8b"


class LogHints(NamedTuple):
    """What the user says about a log, by flags, where the log itself does not."""

    columns: Sequence[str] = ()
    gpu_name: str | None = None
    interval_s: float | None = None
    host: str | None = None  # the one to read, if the log has several
    date_order: str | None = None  # dmy, mdy or ymd
    duration_s: float | None = None  # how much of an endless pipe is wanted
    gpu_memory_bytes: int | None = None  # of the named GPU, for a log that gives its memory in percent


class PartialNote(str):
    """A note for the user that some of the input was skipped or only roughly read, so --fail-on must not pass."""


class Recording(Protocol):
    """Samples that can be read any number of times: a snapshot, a log, the recorder's history, or part of one."""

    origin: Origin
    notes: list[str]  # what was skipped or assumed; complete once `samples` has run to its end

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        """Yield the samples that are later than `after_s`, in order. By default that is all of them."""

    def end_s(self) -> float:
        """Return the time of the last sample."""

    def read_share(self) -> float | None:
        """Return how far the latest pass over the samples has come, from 0 to 1, or None if the size is unknown."""


def unknown_interval(what: str) -> GputopError:
    """Return the error for a log without timestamps. `what` names the feature that needs them."""
    problem = f"This log has no timestamps, and {what} needs the time between its readings."
    return GputopError("unknown-interval", f"{problem} Give --interval S.")


def unknown_date_order(what: str) -> GputopError:
    """Return the error for a log with ambiguous dates. `what` names the feature that needs them."""
    problem = f"This log does not show whether its dates begin with the day or the month, and {what} needs the date."
    return GputopError("ambiguous-date", f"{problem} Give --date-order dmy or --date-order mdy.")


def host_listing(names: Sequence[str]) -> str:
    """Return the first few names, separated by commas, and how many more there are."""
    listing = ", ".join(names[:HOSTS_NAMED])
    return f"{listing} and {len(names) - HOSTS_NAMED} more" if len(names) > HOSTS_NAMED else listing


def no_such_host(name: str | None, known: Sequence[str]) -> GputopError:
    """Return the error for a host that is not in the recording, whose hosts are `known`."""
    listing = host_listing(known) or "no named host"
    return GputopError("no-such-host", f"Nothing was read of a host called {name!r}. The recording has {listing}.")


def open_bytes(path: Path) -> BinaryIO:
    """Open a regular file for reading, decompressing it if it is gzipped. Raise GputopError if that fails."""
    try:
        if path.exists() and not path.is_file():
            raise GputopError("bad-file", f"{path} is a folder or a pipe. Give a file.")
        with path.open("rb") as file:
            gzipped = file.read(2) == GZIP_MAGIC
        return cast(BinaryIO, gzip.open(path) if gzipped else path.open("rb"))
    except OSError as error:
        raise GputopError("cannot-read", f"Cannot read {path}: {error.strerror}.") from None
