"""The question that is asked before a signal is sent."""

import signal
from collections.abc import Sequence
from typing import ClassVar

from textual.binding import BindingType

from gputop import units
from gputop.collectors.jobs import control
from gputop.errors import GputopError
from gputop.render.lines import Block, Line, section_title, wrap_beside_label
from gputop.samples import Process
from gputop.screens.host.page import HostPage
from gputop.screens.keys import JOBS, bind
from gputop.screens.state import MonitorState

ERRORS_SHOWN = 2  # the footer has no room for one from every rank


class ConfirmPage(HostPage):
    """Lists the processes that would get the signal. `y` sends it, and any key that does not scroll cancels."""

    BINDINGS: ClassVar[list[BindingType]] = [
        bind("y", "send", group=JOBS, label="send"),
        bind("n,escape", "cancel", group=JOBS, label="cancel"),
    ]
    FOOTER_KEYS = ()
    REQUIRED_FOOTER_KEYS = ("y", "n")

    def __init__(
        self, state: MonitorState, name: str, signal_name: str = "SIGTERM", processes: Sequence[Process] = ()
    ) -> None:
        super().__init__(state, name)
        self._signal, self._processes = signal.Signals[signal_name], processes

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Disable every binding except yes, no and scrolling, so that any other key reaches `on_key` and cancels."""
        return action in ("send", "cancel", "move", "move_half_screen")

    def on_key(self) -> None:
        """Cancel. Only keys that neither answer nor scroll arrive here."""
        self.action_cancel()
        self.request_redraw()

    def action_cancel(self) -> None:
        """Close the question without sending anything, unless it is closed already."""
        if self.is_active:
            self.navigation.back()

    async def action_send(self) -> None:
        """Send the signal and report the outcome, unless a key that was typed just before has cancelled it."""
        await self.handle_earlier_keys()
        if not self.is_active:
            return
        self.navigation.back()
        errors = []
        for process in reversed(self._processes):  # ranks first: they may end as soon as their launcher does
            try:
                control.send_signal(process, self._signal)
            except GputopError as error:
                errors.append(str(error))
        self.view.tagged = set()
        outcome = f"Sent {self._signal.name} to {units.count(len(self._processes) - len(errors), 'process')}."
        self.state.show_message(" ".join([outcome, *errors[:ERRORS_SHOWN]]), "warning" if errors else "")

    def draw_body(self, width: int, height: int) -> Block:
        """Return the question, and the pid, user and command of each process."""
        question = f"Send {self._signal.name} to {units.count(len(self._processes), 'process')}?"
        body = Block([section_title(question, width, style="heading warning"), []])
        for process in self._processes:
            pid_and_user: Line = [(f"{process.pid:>8}  ", "bold"), (f"{process.user or '':<8}  ", "dim")]
            body.add(wrap_beside_label(pid_and_user, process.command or "", width))
        return body


PAGE = ConfirmPage
