"""The one widget. Textual paints it when it lays the screen out, and from then on it is patched cell by cell."""

from rich.console import COLOR_SYSTEMS
from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gputop.render.lines import Block, fit
from gputop.render.palette import Appearance
from gputop.screens.painter import Painter, style_of


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, look: Appearance, colour_system: str | None) -> None:
        super().__init__()
        self.block = Block()
        self.painter = Painter(look, COLOR_SYSTEMS.get(colour_system or ""))
        self._look = look

    def show(self, block: Block) -> None:
        """Textual would send each changed line from its left edge, and has no public way to send less."""
        self.block, app = block, self.app
        if app.is_running and app._driver and (patch := self.painter.patch(block.lines, app.size.width)):
            app._driver.write(patch)

    def render_line(self, y: int) -> Strip:
        look, width = self._look, self.app.size.width
        line = fit(self.block.lines[y] if y < len(self.block) else [], width)
        return Strip([Segment(look.text(text), style_of(look, roles)) for text, roles in line], width)

    def render_lines(self, crop: Region) -> list[Strip]:
        """Nothing is cached, so a repaint by Textual agrees with the patches."""
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]
