"""The keys, and what the marks mean."""

from gputop.advisor.session.session import Session
from gputop.render.lines import Block, Line, beside, labelled, rule, stack
from gputop.render.pages.page import Page, host_page
from gputop.render.view import View

KEYS = {
    "Move": {
        "↑ ↓  j k": "select, or scroll; also PgUp, PgDn, Home and End",
        "Enter": "open the selected GPU, or attach to the selected job",
        "Tab": "next view: overview, GPU, job, advice, which GPU",
        "g G": "the next or previous GPU",
        "Esc": "back; on the overview, clear the filter and the tags",
        "a": "all the advice, with its evidence",
        "w": "which GPU: every card that holds the job, by speed and cost",
        "E": "events: jobs that began or ended, faults and advice, in order of time",
        "+ -": "a longer or shorter time span",
        "? h": "this help",
        "q Ctrl-C": "quit",
    },
    "Jobs": {
        "/": "filter by command, user, pid, Slurm job or container",
        ", .  r": "sort by the previous or next column; reverse",
        "t  f": "unfold every job as a tree; only the selected one",
        "e": "the full command and the masked environment",
        "Space": "tag, to signal several at once",
        "I T K": "interrupt, terminate or kill, after a confirmation",
    },
    "Keep": {
        "s": "save a snapshot of the whole session in this folder",
        "c": "copy the advice's action to the clipboard, over SSH too",
    },
    "Replay": {
        "p Space": "pause",
        "← →": "seek by a twentieth; Shift for 10 s; 0 to 9 for a tenth",
        "n N": "go to the next or previous event, and pause",
        "[ ]": "slower, faster",
    },
}
NOTES = {
    "Mouse": {
        "click": "select a row, and again to open it; sort by a heading; fold at ▸",
        "point": "at a graph, for its values at that time",
    },
    "Marks": {
        "~": "an estimate, a list price or an inference; ranges aim to cover 80% of outcomes",
        "–": "unknown, which is never shown as zero",
        "✖ ▲ ● ○": "critical, warning, suggestion, remark",
        "▸ ▪": "on a replay's bar, a job's start and its end",
    },
    "Figures": {
        "Utilization": "the share of time in which any kernel ran, not how much of the chip it used",
        "Tensor": "the share of time in which the tensor cores were active; needs Hopper or later",
    },
    "Phases": {
        "steady": "an even load; periodic is one that repeats. Only these two get sizing advice",
        "warming": "a new load that has not settled",
        "drifting": "the load or its memory keeps moving one way; erratic has no direction",
        "stalled": "100% utilization at low power, as when waiting for another rank",
        "‖": "under a graph, a checkpoint or an evaluation. A short phase shows its initial, and ▲ is a stall",
    },
}


def _section(title: str, entries: dict[str, str], width: int) -> list[Line]:
    return [
        rule(title, width),
        *(line for key, text in entries.items() for line in labelled([(f" {key:<13}", "key")], text, width)),
    ]


def help_text(*columns: dict[str, dict[str, str]], width: int) -> Block:
    column = min((width - 3) // 2, 80) if width >= 130 else width
    keys, notes = (stack(*(_section(title, entries, column) for title, entries in part.items())) for part in columns)
    return beside(keys, column, notes) if column < width else stack(keys, notes)


def help_page(session: Session, view: View, width: int, height: int) -> Page:
    return host_page(session, help_text(KEYS, NOTES, width=width))
