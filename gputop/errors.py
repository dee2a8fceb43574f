"""Problems that the user can fix: each is shown as a message and an exit status, never as a traceback."""

import errno

# The exit statuses other than 0.
CHECK_FAILED = 1  # a check such as --fail-on found what it looks for
ERROR = 2  # bad usage or input, or a file that could not be written
NOT_JUDGED = 3  # the source cannot be reached, or a check had too little to go on


class GputopError(Exception):
    """Bad usage or input. `code` is the stable name that `--json` prints."""

    exit_status = ERROR

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class DiskFullError(GputopError):
    """A file could not be written for lack of space. The monitor catches this, and goes on without its export."""


class SourceError(GputopError):
    """There is no driver, or the source of the samples cannot be reached."""

    exit_status = NOT_JUDGED


def usage_error(message: str) -> GputopError:
    """Return the error for a command line that is wrong."""
    return GputopError("usage", message)


def write_error(path: object, error: OSError) -> GputopError:
    """Return the error to show when writing to `path` failed with `error`."""
    error_class = DiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else GputopError
    return error_class("cannot-write", f"Cannot write {path}: {error.strerror}.")
