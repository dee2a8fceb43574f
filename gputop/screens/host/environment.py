"""The page with a process's full command and its environment."""

from gputop.collectors.jobs import control
from gputop.errors import GputopError
from gputop.render.job_table import command_of
from gputop.render.lines import Block, Line, section_title, stack, wrap_beside_label
from gputop.samples import Process
from gputop.screens.host.job import job_heading, no_job_note
from gputop.screens.host.page import REMOTE_PROCESS, Heading, HostPage
from gputop.screens.state import MonitorState


class EnvironmentPage(HostPage):
    """The selected process's command and masked environment. That is read only for this page, and is never stored."""

    def __init__(self, state: MonitorState, name: str) -> None:
        super().__init__(state, name)
        self._read_from: tuple[int, float | None] | None = None  # the pid and its start time
        self._variables: dict[str, str] = {}
        self._why_empty = ""

    def heading(self) -> Heading:
        """Name the selected job, or the host if there is none."""
        job = self.view.job_of(self.session)
        return job_heading(self.session, job) if job else super().heading()

    def draw_body(self, width: int, height: int) -> Block:
        """Return the command and the variables. Those are read again only when another process is selected."""
        process = self.view.process_of(self.session)
        if process is None:
            return no_job_note(self.session)
        if self._read_from != (process.pid, process.started_s):
            self._read_environment(process)
        return stack(
            [
                section_title("Command", width, process.label),
                *wrap_beside_label([(" ", "")], command_of(process), width),
            ],
            [section_title("Environment", width, "as at its start; secrets are masked"), *self._draw_variables(width)],
        )

    def _read_environment(self, process: Process) -> None:
        """Read the process's variables, or note why there are none to show."""
        self._read_from, self._variables = (process.pid, process.started_s), {}
        if self.state.fleet:
            self._why_empty = REMOTE_PROCESS
        elif self.state.player:
            self._why_empty = "Snapshots do not hold the environment."
        else:
            try:
                self._variables, self._why_empty = control.read_environment(process), "It is empty."
            except GputopError as error:
                self._why_empty = f"It cannot be read. {error}"

    def _draw_variables(self, width: int) -> list[Line]:
        """Return the variables in order of name, or the reason why there are none."""
        if not self._variables:
            return wrap_beside_label([(" ", "")], self._why_empty, width, "dim")
        name_width = min(max(map(len, self._variables)), width // 3)
        lines = []
        for name, value in sorted(self._variables.items()):
            lines += wrap_beside_label([(f" {name:<{name_width}}  ", "code")], value, width)
        return lines


PAGE = EnvironmentPage
