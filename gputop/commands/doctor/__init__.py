"""gputop doctor: show what gputop can read on this machine, and why it cannot read the rest."""

import argparse
import asyncio
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gputop import __version__, units
from gputop.advisor.refusals import describe_refusal
from gputop.catalog import Catalog
from gputop.cli.context import CommandContext, print_json
from gputop.cli.from_recording import history_folder
from gputop.collectors.jobs.feed import feed_folder, is_private
from gputop.collectors.jobs.stacks.py_spy import find_py_spy, host_refusal
from gputop.collectors.live import LiveCollector
from gputop.commands.doctor.check import Check
from gputop.commands.doctor.gpu_checks import driver_checks
from gputop.commands.doctor.torch_checks import torch_checks
from gputop.config import Config, config_folder, load_config
from gputop.errors import CHECK_FAILED, GputopError
from gputop.privacy.redact import printable
from gputop.recording.recorder.folder import recorder_in
from gputop.recording.recorder.history import RecordedHistory
from gputop.recording.recorder.timeline import place_segments
from gputop.render.lines import wrap_beside_label
from gputop.render.palette import Appearance
from gputop.render.terminal import print_lines, text_width
from gputop.samples import Sample

SHARED_FLAGS = ()
EXAMPLES = """\
  gputop doctor                              check the driver, the GPUs, the recorder and torch
  gputop doctor --python .venv/bin/python    check the torch of that environment"""

SCHEMA = "gputop.doctor/1"
SECOND_READING_AFTER_S = 0.3  # rates and counters show only in a second reading
RECORDER_SILENT_S = 60  # a running recorder writes every few seconds
MAX_TEXT_WIDTH = 110
_SYMBOLS = {"ok": ("● ", "good"), "note": ("○ ", "info"), "warning": ("▲ ", "warning"), "error": ("✖ ", "critical")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add --python."""
    parser.add_argument("--python", metavar="PATH", help="the Python whose torch to check (default: the one on PATH)")


def run(args: argparse.Namespace) -> int:
    """Run and print every check, going on past a bad config or a missing driver. Return the exit status."""
    checks = [Check("gputop", "ok", f"{__version__} on Python {sys.version.split()[0]}")]
    last_error: GputopError | None = None
    catalog, config, sample = Catalog(), Config(), None  # these stand in for whatever fails to load
    try:
        catalog = Catalog(config_folder())
        config = load_config(catalog, args.config)
        detail = f"{args.config or config_folder()}; {len(catalog.cards)} GPUs in the catalog"
        checks.append(Check("config", "ok", detail))
    except GputopError as error:
        last_error = error
        checks.append(Check("config", "error", str(error)))
    try:
        collector, sample = asyncio.run(_read_twice())
        checks += driver_checks(sample, collector.gpus.readers, catalog)
    except GputopError as error:
        last_error = error
        checks.append(Check("driver", "error", str(error)))
    checks.append(_recorder_check(history_folder(CommandContext(args, config, catalog)), config))
    checks.append(_probe_folder_check())
    checks.append(_stacks_check())
    checks += torch_checks(args.python, sample)

    if args.json:
        print_json(_checks_json(checks, last_error))
    else:
        _print_checks(checks, Appearance.of_terminal(args.ascii, args.light))
    if last_error:  # a bad config or a missing driver has the status that every command gives it
        return last_error.exit_status
    return CHECK_FAILED if any(check.status == "error" for check in checks) else 0


def _checks_json(checks: Sequence[Check], error: GputopError | None) -> dict[str, Any]:
    """Return the document that --json prints. `error` is what would stop other commands, if anything."""
    document: dict[str, Any] = {"schema": SCHEMA, "checks": [check._asdict() for check in checks]}
    if error:
        document["error"] = {"code": error.code, "message": str(error)}
    return document


def _print_checks(checks: Sequence[Check], appearance: Appearance) -> None:
    """Print each check as a symbol for its status, its topic, and its wrapped detail."""
    width = min(text_width(), MAX_TEXT_WIDTH)
    for check in checks:
        label = [_SYMBOLS[check.status], (f"{check.topic:<11}", "bold")]
        print_lines(wrap_beside_label(label, printable(check.detail), width), appearance)


async def _read_twice() -> tuple[LiveCollector, Sample]:
    """Start the driver and take two samples. Return the collector and the second sample."""
    collector = await LiveCollector.start()
    await collector.sample()
    await asyncio.sleep(SECOND_READING_AFTER_S)
    return collector, await collector.sample()


def _recorder_check(folder: Path, config: Config) -> Check:
    """Check whether `gputop record` is running and writing to this folder, and how much history is there."""
    try:
        segments = place_segments(folder)
    except GputopError as error:
        return Check("recorder", "warning", str(error))
    running_recorder = recorder_in(folder)
    state = running_recorder or "none is running; `gputop record` starts one"
    end_s = RecordedHistory(segments).end_s()
    if not end_s:
        return Check("recorder", "ok" if running_recorder else "note", f"{state}. No history in {folder}")
    size_mb = sum(placed.segment.disk_bytes() for placed in segments) / 1e6
    age_s = max(time.time() - end_s, 0)
    extent = f"{units.duration(end_s - segments[0].start_s)} of history, to {units.duration(age_s)} ago"
    detail = f"{state}. {extent}: {size_mb:,.2f} MB in {folder}"
    if running_recorder and age_s > RECORDER_SILENT_S + config.interval:
        return Check("recorder", "warning", f"{detail}. It is not writing: is the disk full?")
    return Check("recorder", "ok" if running_recorder else "note", detail)


def _probe_folder_check() -> Check:
    """Check that the folder for probe reports is private to this user, or can be created.

    The probe is the code that `gputop run` loads into a PyTorch job. It writes the job's step timings there.
    """
    folder = feed_folder()
    can_be_created = not os.path.lexists(folder) and os.access(folder.parent, os.W_OK)
    if is_private(folder) or can_be_created:
        return Check("probe", "ok", f"jobs under `gputop run` report to {folder}")
    return Check("probe", "warning", f"{folder} cannot be made private to you. Set GPUTOP_FEED to another folder.")


def _stacks_check() -> Check:
    """Check that py-spy is installed, and that this machine lets it read the processes of this user."""
    py_spy = find_py_spy()
    if refusal := host_refusal() if py_spy else "no-py-spy":
        return Check("stacks", "note", describe_refusal(refusal))
    return Check("stacks", "ok", f"{py_spy} can read the stacks of your jobs")
