"""What the keys do to the view. Nothing here touches the terminal or another process."""

from gputop.advisor.session.session import Session
from gputop.render.job_table import SORT_KEYS, table_entries
from gputop.render.pages.events import marks_in_view, selected_mark
from gputop.render.view import SPANS_S, PageName, Row, View
from gputop.samples import Process

TAB_ORDER: tuple[PageName, ...] = ("overview", "gpu", "job", "advice", "choice")


class Navigation:
    def __init__(self, view: View) -> None:
        self._view = view
        self._trail: list[PageName] = []
        self._position = 0

    def rows(self, session: Session) -> list[Row]:
        return [Row(gpu=track.index) for track in session.tracks] + [e.row for e in table_entries(session, self._view)]

    def keep_selection(self, session: Session) -> None:
        """The selection stays on its job. When that goes, a neighbour takes over, though not on the job's own page."""
        view = self._view
        attached = [job.id for job in session.shown_jobs() if job.id in session.attached]
        if attached and view.page == "job" and view.selected.job not in session.jobs:
            view.selected = Row(job=attached[0])
        if view.selected == Row() and (track := view.track_of(session)):
            view.selected = Row(gpu=track.index)
        if view.page != "overview" or view.selected.gpu is not None or not (rows := self.rows(session)):
            return
        if view.selected not in rows:
            whole_job = Row(job=view.selected.job)
            view.selected = whole_job if whole_job in rows else rows[min(self._position, len(rows) - 1)]
        self._position = rows.index(view.selected)

    def show(self, page: PageName) -> None:
        """Asking for the page that is open closes it."""
        if page == self._view.page:
            self.back()
            return
        self._trail = [each for each in (*self._trail, self._view.page) if each != page]
        self._turn_to(page)

    def back(self) -> None:
        view = self._view
        if view.page == "overview":
            view.filter, view.tagged = "", set()
        else:
            self._turn_to(self._trail.pop() if self._trail else "overview")

    def next_page(self, step: int) -> None:
        page = self._view.page
        self._trail = []
        self._turn_to(TAB_ORDER[(TAB_ORDER.index(page) + step) % len(TAB_ORDER)] if page in TAB_ORDER else "overview")

    def _turn_to(self, page: PageName) -> None:
        self._view.page, self._view.scroll, self._view.pointer, self._view.signal = page, 0, None, None
        self._view.option = self._view.mark = None

    def open(self) -> None:
        if self._view.page == "overview":
            self.show("job" if self._view.selected.job else "gpu")
        elif self._view.page == "gpu":
            self.show("job")

    def move(self, session: Session, steps: int) -> None:
        view = self._view
        if view.page == "choice" and (option := self._option_after(session, steps)):
            view.option = option
        elif view.page == "events" and (events := marks_in_view(session, view)):
            view.mark = events[min(max(selected_mark(events, session, view) + steps, 0), len(events) - 1)]
        elif view.page != "overview":
            view.scroll += steps
        elif rows := self.rows(session):
            position = rows.index(view.selected) if view.selected in rows else 0
            view.selected = rows[min(max(position + steps, 0), len(rows) - 1)]

    def _option_after(self, session: Session, steps: int) -> str | None:
        from gputop.render.pages.choice import choice_in_view, selected_option

        if not (found := choice_in_view(session, self._view)):
            return None
        options = found[1].ranking.options
        position = options.index(selected_option(found[1], self._view))
        return options[min(max(position + steps, 0), len(options) - 1)].label

    def next_gpu(self, session: Session, step: int) -> None:
        tracks, track = session.tracks, self._view.track_of(session)
        if track:
            self._view.selected = Row(gpu=tracks[(tracks.index(track) + step) % len(tracks)].index)
            self._view.option = None

    def change_span(self, session: Session, step: int) -> None:
        position = SPANS_S.index(int(self._view.span_of(session))) + step
        self._view.span_s = SPANS_S[min(max(position, 0), len(SPANS_S) - 1)]

    def next_sort(self, step: int) -> None:
        self.sort_by(SORT_KEYS[(SORT_KEYS.index(self._view.sort) + step) % len(SORT_KEYS)])

    def sort_by(self, key: str) -> None:
        view = self._view
        view.sort, view.reverse = key, key == view.sort and not view.reverse

    def toggle_tree(self) -> None:
        self._view.tree, self._view.toggled = not self._view.tree, set()

    def fold(self, row: Row) -> None:
        if row.job:
            self._view.toggled ^= {row.job}

    def tag(self, session: Session) -> None:
        if self._view.page == "overview" and self._view.selected.job:
            self._view.tagged ^= {self._view.selected}
            self.move(session, 1)

    def type_filter(self, key: str, text: str | None) -> None:
        view = self._view
        if key == "backspace":
            view.filter = view.filter[:-1]
        elif key in ("escape", "ctrl+u"):
            view.filter = ""
        elif text and text.isprintable():
            view.filter += text
        view.typing = key not in ("enter", "escape", "down", "up")

    def processes_to_signal(self, session: Session) -> list[Process]:
        """Those of the tagged rows, or else of the selected one. A job's row stands for its launcher and ranks."""
        view = self._view
        shown = view.job_of(session) if view.page == "job" else None
        rows = {Row(job=shown.id)} if shown else view.tagged or {view.selected}
        return [
            process
            for job in session.jobs.values()
            for process in job.processes
            if Row(job=job.id) in rows or Row(job=job.id, pid=process.pid) in rows
        ]
