"""The fleet screen's keys, and what its marks mean."""

from gputop.advisor.accounting.waste import BASIS
from gputop.render.pages import help as of_host

KEYS = {
    "Move": {
        "↑ ↓  j k": "select; also PgUp, PgDn, Home and End",
        "← →  g G": "the next or previous column of tiles. In a replay the arrows seek",
        "Enter": "open the host, or the job; on a user, show their hosts",
        "Esc": "back, also from a host; on the map, clear the filter",
        "Tab": "next view: hosts, jobs, users, advice",
        "a": "all the advice, with its evidence",
        "? h": "this help",
        "q Ctrl-C": "quit",
    },
    "Map": {
        "m M": "the next or previous metric: utilization, waste, memory, power, tensor cores, temperature",
        ", .": "sort hosts by trouble, waste or name; jobs and users by waste now or so far",
        "/": "filter by host, user, command, Slurm job, card or state",
    },
    "Keep": {"s": "save a snapshot of every host in this folder", "c": of_host.KEYS["Keep"]["c"]},
    "Replay": of_host.KEYS["Replay"],
}
NOTES = {
    "Mouse": {"click": "select, and again to open; the legend for the next metric, and the heading for the next sort"},
    "Marks": {
        "▁▃▅▆▇": "a GPU's metric in fifths, where there is no room for its figure",
        "·": "a GPU that nobody uses",
        **{mark: text for mark, text in of_host.NOTES["Marks"].items() if "▸" not in mark},
    },
    "Figures": {
        "Waste": BASIS,
        "Wasting": "how many GPUs' worth, where there is no price or the cards are your own",
        "Utilization": of_host.NOTES["Figures"]["Utilization"],
    },
    "Hosts": {
        "stale": "it has stopped answering; lost, its connection is gone. Its silence counts for nothing",
        "signals": "and the environment are for this machine's processes only",
    },
}
