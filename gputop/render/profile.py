"""The pane for a job whose stacks are sampled: the lines in which its main thread spends its time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gputop import units
from gputop.advisor.refusals import describe_refusal
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.render.lines import Line, fit_to_width, section_title, wrap_beside_label

if TYPE_CHECKING:
    from gputop.advisor.session.place_times import LineShare

LEAST_SHARE = 0.02  # a smaller share is within the error of sampling
NEARLY_ALL = 0.9  # of a line's time. A call that takes less of it is shown with its own share
WORKER_LINES_SHOWN = 2
SUMMARY_ROWS = 6  # of the pane in a printed summary


class ProfileRow(NamedTuple):
    """One line of code in the pane."""

    share: str
    address: str
    what: str


class ProfileSummary(NamedTuple):
    """What is shown of a job's profile, on the screen and in a report."""

    title: str
    basis: str
    rows: list[ProfileRow]


def profile_summary(job: Job, max_rows: int, live: bool) -> ProfileSummary | None:
    """Return the job's largest lines, recently if `live` and otherwise overall, or None if no stack was read.

    If the GPU waits for some lines, those are given. The workers' lines follow a wait for the DataLoader.
    """
    profile = job.profile
    if profile is None or profile.main is None:
        return None
    times, worker_times = (thread.recent if live else thread.overall for thread in (profile.main, profile.workers))
    title, lines = "Where the main thread is while the GPU waits", _notable(times.waiting_lines())
    if not lines:
        title, lines = "Where the main thread is", _notable(times.lines())
    rows = []
    for line in lines:
        rows.append(_row(line, prefix=""))
        if line.place.activity == "loader-wait":
            rows += [_row(worker, "workers: ") for worker in _notable(worker_times.host_lines())[:WORKER_LINES_SHOWN]]
    return ProfileSummary(title, units.count(times.samples, "sample"), rows[:max_rows])


def _notable(lines: Sequence["LineShare"]) -> list["LineShare"]:
    return [line for line in lines if line.share >= LEAST_SHARE]


def _row(line: "LineShare", prefix: str) -> ProfileRow:
    place, what = line.place, line.place.function
    if place.call not in (None, place.function):
        is_only_part = line.place_share < NEARLY_ALL * line.share
        part = f"{units.percent(100 * line.place_share / line.share)} of that " if is_only_part else ""
        what += f", {part}in {place.call}"
    return ProfileRow(units.percent(100 * line.share), prefix + place.address, what)


def profile_pane(session: Session, job: Job, width: int, rows: int, live: bool = True) -> list[Line]:
    """Return at most `rows` lines on where the job's main thread is, or on why that is unknown. It may be empty."""
    summary = profile_summary(job, rows - 1, live)
    if summary is None and job.profile and job.profile.refusal:
        text = wrap_beside_label([(" ", "")], describe_refusal(job.profile.refusal), width, "dim")
        return [section_title("Where the main thread is", width), *text][:rows]
    if summary is None or not summary.rows:
        return []
    address_width = max(len(row.address) for row in summary.rows)
    lines = [
        fit_to_width([(f"{share:>4}  ", "bold"), (address.ljust(address_width), "code"), (f"  {what}", "dim")], width)
        for share, address, what in summary.rows
    ]
    return [section_title(summary.title, width, summary.basis), *lines]
