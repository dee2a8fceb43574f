"""Open a log that a test has written."""

from pathlib import Path

from gputop.collectors.files import open_recording
from gputop.recording.recording import LogHints


def opened(content, **hints):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_recording(Path("log"), LogHints(**hints))


def read(content, **hints):
    """The samples and the notes."""
    recording = opened(content, **hints)
    return list(recording.samples()), recording.notes
