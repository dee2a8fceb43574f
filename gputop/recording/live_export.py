"""The export of a live session. A full disk ends the recording, not the monitoring."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gputop.errors import DiskFullError, write_error
from gputop.samples import Sample

if TYPE_CHECKING:
    from gputop.recording.snapshot.export import Export


class LiveExport:
    """Writes a live session to the snapshot of --export, if there is one, and gives up if the disk fails."""

    def __init__(self, notes: list[str]) -> None:
        """A failure is reported by appending a sentence to `notes`."""
        self.export: Export | None = None
        self.has_failed = False  # the snapshot lacks some or all of the session
        self._notes = notes

    def start(self, open_export: "Callable[[], Export | None]") -> None:
        """Begin the export that `open_export` returns, if any. A full disk only adds a note."""
        try:
            self.export = open_export()
        except DiskFullError as error:
            self.has_failed = True
            self._notes.append(f"{error} Nothing is recorded.")

    def add(self, sample: Sample) -> None:
        self._write(lambda export: export.add(sample))

    def close(self) -> None:
        self._write(lambda export: export.close())

    def _write(self, write: "Callable[[Export], None]") -> None:
        """Call `write` on the export, if there is one.

        An OSError ends the export. For a file it only adds a note, and for standard output it is raised.
        """
        export = self.export
        if export is None:
            return
        try:
            write(export)
        except OSError as error:
            self.export, self.has_failed = None, True
            if export.path is None:
                raise
            self._notes.append(f"{write_error(export.path, error)} The recording stops here.")
