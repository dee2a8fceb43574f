"""Open the recording that the flags name."""

from pathlib import Path

from gputop.cli.setup import Setup
from gputop.collectors.files import demo_path, open_recording
from gputop.snapshot.recording import LogHints, Recording


def is_recorded(setup: Setup) -> bool:
    return setup.args.file is not None or setup.args.demo is not None


def recording_of(setup: Setup, path: Path | None = None) -> Recording:
    """`path` is for the commands that take several files."""
    args = setup.args
    gpu_name = next(iter(setup.catalog.one(args.gpu).names), None) if args.gpu else None
    return open_recording(path or args.file or demo_path(args.demo), LogHints(args.columns, gpu_name, args.interval))
