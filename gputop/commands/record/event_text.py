"""The recorder's events as text: in its own log, and for `gputop record --events`."""

import sys
import time

from gputop import units
from gputop.cli.context import CommandContext, print_json
from gputop.cli.from_recording import history_folder, open_history, require_samples
from gputop.recording.recorder.journal import Entry
from gputop.render.advice import SYMBOLS
from gputop.render.lines import Line, wrap_beside_label
from gputop.render.terminal import note_lines, print_lines, text_width
from gputop.rule_list import RULES
from gputop.when import date_and_time

SCHEMA = "gputop.events/1"
UNWRAPPED_WIDTH = 10**4  # in a pipe each event stays on one line, for grep


def print_events(context: CommandContext) -> None:
    """Print the events that were recorded between --since and --until, and the gaps in that history."""
    history = open_history(context)
    entries = history.entries()
    if not entries:  # "no events" must not hide that nothing was recorded
        require_samples(history, history_folder(context))
    gaps = [f"Nothing was recorded {gap}." for gap in history.gaps(time.time())]
    notes = [*history.notes, *gaps]
    is_simulated = history.origin.simulated
    if context.args.json:
        events = [entry.as_json() for entry in entries]
        print_json({"schema": SCHEMA, "simulated": is_simulated, "events": events, "notes": notes})
        return
    width = text_width() if sys.stdout.isatty() else UNWRAPPED_WIDTH
    lines = [
        line for entry in entries for line in wrap_beside_label(_time_and_severity(entry), _description(entry), width)
    ]
    if not lines:
        history_name = "simulated history" if is_simulated else "history"
        lines = [[(f"No events in the {history_name} of that period.", "")]]
    print_lines([*lines, *note_lines(notes, width)], context.appearance)


def plain_event_line(entry: Entry) -> str:
    """Return the event as one line without colours."""
    return "".join(text for text, _ in _time_and_severity(entry)) + _description(entry)


def _time_and_severity(entry: Entry) -> Line:
    """Return the two columns that start an event's line."""
    return [
        (date_and_time(entry.time_s, entry.utc_offset_s) + " ", "dim"),
        (f"{SYMBOLS[entry.severity]} {entry.severity:<11}", entry.severity),
    ]


def _description(entry: Entry) -> str:
    """Return the event's title, with its GPUs, its repeats, and a warning if it is simulated."""
    text = f"Simulated: {entry.title}" if entry.simulated else entry.title
    if entry.gpus and not _title_always_names_gpus(entry):
        text += f" (GPU {units.index_ranges(list(entry.gpus))})"
    if entry.repeats:
        text += f" (and {entry.repeats:,} more like it)"
    return text


def _title_always_names_gpus(entry: Entry) -> bool:
    """Return whether this kind of event names its GPUs in its title, as in "GPU 2 is lost"."""
    if entry.rule is None:
        return entry.job is None  # an Xid, or GPUs that became busy or idle with no process listed
    return entry.rule in RULES and RULES[entry.rule].is_hardware
