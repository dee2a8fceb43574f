"""The page of one GPU."""

from typing import ClassVar

from textual.binding import BindingType

from gputop.render.details import details
from gputop.render.graphs import graphs
from gputop.render.lines import Block, beside, stack
from gputop.render.peaks import peaks
from gputop.screens.host.page import Heading, HostPage
from gputop.screens.keys import PAGES, bind
from gputop.screens.page import MIN_WIDTH_FOR_SIDE_PANE, pane_widths

MIN_GRAPH_ROWS = 6
SPARE_ROWS = 3  # around the graphs of a narrow page


class GpuPage(HostPage):
    """The selected GPU's graphs, its use against the card's peaks, and its details."""

    BINDINGS: ClassVar[list[BindingType]] = [bind("enter", "open_job", "On a GPU's page, open its job", PAGES, "job")]
    FOOTER_KEYS = ("escape", "a", "g", "enter", "w", "plus", "s", "tab")

    def action_open_job(self) -> None:
        self.navigation.open("host.job")

    def heading(self) -> Heading:
        """Name the selected GPU, or the host if it has none."""
        track = self.view.track_of(self.session)
        if track is None:
            return super().heading()
        return Heading([(f"GPU {track.index}  ", "bold"), (track.label, "")], [track])

    def draw_body(self, width: int, height: int) -> Block:
        """Return the graphs, with the bars of resource use and the details beside them if wide, or else below."""
        session, track = self.session, self.view.track_of(self.session)
        if track is None:
            return Block()
        if width >= MIN_WIDTH_FOR_SIDE_PANE:
            main_width, side_width = pane_widths(width)
            side = stack(peaks([track], side_width), details(session, track, side_width))
            return beside(graphs(session, self.view, [track], main_width, height - 1), main_width, side)
        below = stack(peaks([track], width), details(session, track, width))
        graph_rows = max(height - len(below) - SPARE_ROWS, MIN_GRAPH_ROWS)
        return stack(graphs(session, self.view, [track], width, graph_rows), below)


PAGE = GpuPage
