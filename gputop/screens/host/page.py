"""The base of the pages that show one host."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from textual.binding import BindingType

from gputop.advisor.advice import Advice
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render import chrome
from gputop.render.advice import findings_for_pane
from gputop.render.lines import Line, left_and_right
from gputop.render.verdict import verdict
from gputop.render.view import SPANS_S, Row
from gputop.samples import Process
from gputop.screens.keys import GRAPHS, JOBS, bind
from gputop.screens.page import Page, clamp_index
from gputop.screens.page_list import HOST_PAGES, opening_keys
from gputop.screens.replay import partial_history_note

REMOTE_PROCESS = "Signals and the environment are for this machine only. Log in to that host."
MIN_ROWS_FOR_HEADER_GAP, MIN_ROWS_FOR_GAP_WITH_BANNER = 16, 26  # the gap is a blank line below the header


class Heading(NamedTuple):
    """What a page is about."""

    name: Line  # shown in the title
    tracks: Sequence[GpuTrack]  # the GPUs that the title's power and cost, and the verdict, are about


class HostPage(Page):
    """A page about one host, under that host's title and status line."""

    BINDINGS: ClassVar[list[BindingType]] = [
        *opening_keys(HOST_PAGES),
        bind("g", "next_gpu(1)", "Select the next GPU", GRAPHS, "next GPU"),
        bind("G", "next_gpu(-1)", "Select the previous GPU", GRAPHS),
        bind("plus,equals_sign", "change_span(1)", "Show a longer time span", GRAPHS, "span", "+-"),
        bind("minus", "change_span(-1)", "Show a shorter time span", GRAPHS),
        bind("slash", "filter", "Filter by command, user, pid, Slurm job or container", JOBS, "filter"),
        bind("I", "ask_to_signal('SIGINT')", "Interrupt the tagged or selected jobs; asks first", JOBS),
        bind("T", "ask_to_signal('SIGTERM')", "Terminate the tagged or selected jobs; asks first", JOBS),
        bind("K", "ask_to_signal('SIGKILL')", "Kill the tagged or selected jobs; asks first", JOBS),
    ]

    @property
    def session(self) -> Session:
        return self.state.session

    def heading(self) -> Heading:
        """Return what the page is about. Unless a page overrides this, that is the whole host."""
        return Heading(chrome.host_name_and_gpus(self.session), self.session.tracks)

    def prepare(self) -> None:
        """Tell the tables which page they are on, and select a GPU if nothing is selected yet."""
        view = self.view
        view.page = self.short_name
        if view.selected == Row() and (track := view.track_of(self.session)):
            view.selected = Row(gpu=track.index)

    def draw_header(self, width: int, terminal_height: int) -> list[Line]:
        """Return the banner for simulated data, the title, the status line and, in a tall terminal, a blank line."""
        session, heading = self.session, self.heading()
        banner = chrome.banner(session, self.view, width)
        lines = [
            *banner,
            chrome.title(session, heading.tracks, heading.name, width),
            left_and_right(verdict(session, heading.tracks), partial_history_note(self.state), width),
        ]
        if terminal_height >= (MIN_ROWS_FOR_GAP_WITH_BANNER if banner else MIN_ROWS_FOR_HEADER_GAP):
            lines.append([])
        return lines

    def action_next_gpu(self, step: int) -> None:
        """Select the next GPU, or the previous one with a step of -1. After the last comes the first."""
        tracks, track = self.session.tracks, self.view.track_of(self.session)
        if track:
            self.view.selected = Row(gpu=tracks[(tracks.index(track) + step) % len(tracks)].index)

    def action_change_span(self, step: int) -> None:
        """Make the graphs cover the next longer time span, or the next shorter one with a step of -1."""
        position = SPANS_S.index(int(self.view.span_of(self.session)))
        self.view.span_s = SPANS_S[clamp_index(position + step, len(SPANS_S))]

    def action_filter(self) -> None:
        """Go to the overview, which has the table of jobs, and prompt for a filter."""
        self.navigation.switch_to("host.overview")
        self.prompt_for_filter()

    def advice_to_copy(self) -> Advice | None:
        """Return the first advice with an action. Advice on other GPUs counts only if the selected one has none."""
        track = self.view.track_of(self.session)
        findings = findings_for_pane(self.session, [track.index] if track else [])
        on_selected_gpu = [finding.advice for finding in findings if track and track.index in finding.gpus]
        worth_copying = [advice for advice in on_selected_gpu if advice.actionable or advice.paste]
        candidates = worth_copying or [finding.advice for finding in findings]
        return next((advice for advice in candidates if advice.action), None)

    def rows_to_signal(self) -> set[Row]:
        """Return the rows that a signal is meant for: the tagged ones, or else the selected one."""
        return self.view.tagged or {self.view.selected}

    def action_ask_to_signal(self, signal_name: str) -> None:
        """Ask whether to send a signal to the chosen processes. A job's row stands for its launcher and its ranks."""
        rows = self.rows_to_signal()
        processes = [
            process
            for job in self.session.jobs.values()
            for process in job.processes
            if Row(job=job.id) in rows or Row(job=job.id, pid=process.pid) in rows
        ]
        if refusal := self._why_not_signal(processes):
            self.state.show_message(refusal, "warning")
        else:
            self.navigation.open("host.confirm", signal_name=signal_name, processes=processes)

    def _why_not_signal(self, processes: Sequence[Process]) -> str | None:
        """Return the reason why these processes must not be signalled, or None if they may be."""
        if self.state.player:
            return "This is a recording: there is no process to signal."
        if self.state.fleet:
            return REMOTE_PROCESS
        if self.view.readonly:
            return "Signals are off in read-only mode."
        if not processes:
            return "Select or tag a job first."
        if any(process.started_s is None for process in processes):  # the pid is not visible in this namespace
            return "That pid is the host's, and means nothing in this container."
        return None
