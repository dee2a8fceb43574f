"""The list of pages. To add one, write its module and give it a line here."""

from typing import NamedTuple

from textual.binding import Binding

from gputop.screens.keys import PAGES, bind


class PageEntry(NamedTuple):
    """One page, and the ways to reach it. Its module is imported only when the page is first opened."""

    name: str  # its module under `gputop.screens`, which sets `PAGE` to the page's class
    keys: str = ""  # open it, and close it again
    label: str = ""  # for those keys, in the footer
    help: str = ""  # for those keys, on the help page and in the command palette
    tab: bool = False  # whether Tab stops at it


# The first page of each list is its home page.
HOST_PAGES = (
    PageEntry("host.overview", tab=True),
    PageEntry("host.gpu", tab=True),
    PageEntry("host.job", tab=True),
    PageEntry("host.advice", "a", "advice", "Show all the advice, with its evidence", tab=True),
    PageEntry("host.choice", "w", "which GPU", "Compare the GPUs that fit the job, by speed and cost", tab=True),
    PageEntry("host.events", "E", "events", "List the events: job starts and ends, faults, advice"),
    PageEntry("host.environment", "e", "environment", "Show the job's full command and masked environment"),
    PageEntry("host.help", "question_mark,h,f1", "help", "Show the help"),
    PageEntry("host.confirm"),
)
FLEET_PAGES = (
    PageEntry("fleet.hosts", tab=True),
    PageEntry("fleet.jobs", tab=True),
    PageEntry("fleet.users", tab=True),
    PageEntry("fleet.notices", "a", "advice", "Show all the advice, with its evidence", tab=True),
    PageEntry("fleet.help", "question_mark,h,f1", "help", "Show the help"),
)


def opening_keys(pages: tuple[PageEntry, ...]) -> list[Binding]:
    """Return a binding for each of the pages that has keys of its own."""
    return [bind(page.keys, f"toggle_page({page.name!r})", page.help, PAGES, page.label) for page in pages if page.keys]
