"""The JSON report of several hosts: the hosts' own reports joined, and the fleet's waste."""

from collections.abc import Sequence

from gputop.advisor.advice import SEVERITIES
from gputop.advisor.fleet.fleet import Fleet
from gputop.render.json_report.host import provenance, report, unix_time
from gputop.render.json_report.waste import waste_of
from gputop.render.json_values import Json
from gputop.samples import Host

# The lists of a host's report that are joined across hosts, with a "host" in each entry.
PER_HOST_LISTS = ("gpus", "processes", "jobs", "servers", "advice", "choices", "events", "marks")
RELATIVE_TIMES = ("from_s", "until_s", "at_s", "ended_s")  # the keys that count from the start of the session


def fleet_report(fleet: Fleet, notes: Sequence[str] = (), brief: bool = False) -> Json:
    """Return a report shaped like one host's, whose lists hold the entries of all the hosts, and with `waste` added."""
    host_reports = {host: report(session, notes, brief) for host, session in fleet.sessions.items()}
    joined = next(iter(host_reports.values())) | _joined_lists(fleet, host_reports)
    joined["hosts"] = [host for host_report in host_reports.values() for host in host_report["hosts"]]
    joined["time_s"] = unix_time(fleet.time_s, fleet.first)
    joined["duration_s"] = None if fleet.origin.interval_unknown else fleet.duration_s
    # These notes say what a long recording no longer keeps, such as its oldest jobs.
    dropped = [f"{host}: {note}" for host, session in fleet.sessions.items() for note in session.dropped_notes]
    joined["notes"] = [*notes, *dropped]
    if len(host_reports) > 1:  # no one host's name or driver stands for them all
        commits = [commit for part in host_reports.values() for commit in part["provenance"]["git_commits"]]
        joined["provenance"] = provenance(fleet.origin, Host(), {}) | {"git_commits": commits}
    if not fleet.origin.interval_unknown:
        joined["waste"] = waste_of(fleet, brief)
    return joined


def _joined_lists(fleet: Fleet, host_reports: dict[str, Json]) -> Json:
    """Join the hosts' lists, with times counted from the fleet's start. Sort advice by severity, events by time."""
    lists: dict[str, list[Json]] = {name: [] for name in PER_HOST_LISTS}
    for host, host_report in host_reports.items():
        delay_s = fleet.sessions[host].began_s - fleet.began_s
        for name, entries in lists.items():
            entries.extend(_with_times_shifted(entry, delay_s) | {"host": host} for entry in host_report[name])
    lists["advice"].sort(key=lambda advice: SEVERITIES.index(advice["severity"]))
    for name in ("events", "marks"):
        lists[name].sort(key=lambda entry: entry["at_s"] or 0)
    return lists


def _with_times_shifted(entry: Json, delay_s: float) -> Json:
    """Return a copy of the entry in which each known relative time is `delay_s` later."""
    return entry | {key: round(entry[key] + delay_s, 1) for key in RELATIVE_TIMES if entry.get(key) is not None}
