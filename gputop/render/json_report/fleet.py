"""The JSON report of several hosts: each host's own, joined, and their waste."""

from collections.abc import Sequence

from gputop.advisor.advice import SEVERITIES
from gputop.advisor.fleet.fleet import Fleet
from gputop.render.json_report.host import provenance, report, unix_time
from gputop.render.json_report.waste import waste_of
from gputop.render.json_values import Json
from gputop.samples import Host

JOINED = ("hosts", "gpus", "processes", "jobs", "servers", "advice", "choices", "events", "marks")
SINCE_START = ("from_s", "until_s", "at_s", "ended_s")


def fleet_report(fleet: Fleet, notes: Sequence[str] = (), brief: bool = False) -> Json:
    parts = [report(session, notes, brief) for session in fleet.sessions.values()]
    whole: Json = parts[0] | {name: [] for name in JOINED}
    whole["time_s"] = unix_time(fleet.time_s, fleet.first)
    whole["duration_s"] = None if fleet.origin.interval_unknown else fleet.duration_s
    dropped = [f"{host}: {note}" for host, session in fleet.sessions.items() for note in session.dropped_notes]
    whole["notes"] = [*notes, *dropped]
    for (host, session), part in zip(fleet.sessions.items(), parts):
        for name in JOINED:
            entries = (_later(entry, session.began_s - fleet.began_s) for entry in part[name])
            whole[name] += entries if name == "hosts" else ({**entry, "host": host} for entry in entries)
    if len(parts) > 1:
        commits = [commit for part in parts for commit in part["provenance"]["git_commits"]]
        whole["provenance"] = provenance(fleet.origin, Host(), {}) | {"git_commits": commits}
    whole["advice"].sort(key=lambda advice: SEVERITIES.index(advice["severity"]))
    for name in ("events", "marks"):
        whole[name].sort(key=lambda entry: entry["at_s"] or 0)
    return whole if fleet.origin.interval_unknown else whole | {"waste": waste_of(fleet, brief)}


def _later(entry: Json, by_s: float) -> Json:
    return entry | {name: round(entry[name] + by_s, 1) for name in SINCE_START if entry.get(name) is not None}
