"""The page with all the advice."""

from gputop.render.all_advice import all_advice
from gputop.render.lines import Block
from gputop.screens.host.page import HostPage


class AdvicePage(HostPage):
    """Every finding of the session with its evidence, and what else was checked."""

    FOOTER_KEYS = ("escape", "c", "w", "down", "s", "tab")

    def draw_body(self, width: int, height: int) -> Block:
        return all_advice(self.session, width)


PAGE = AdvicePage
