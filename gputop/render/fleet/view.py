"""What the user has chosen to look at in a fleet."""

from dataclasses import dataclass, field
from typing import Literal

from gputop.render.view import View

FleetPage = Literal["hosts", "jobs", "users", "notices", "help"]
SORTS = {"hosts": ("trouble", "waste", "name"), "jobs": ("now", "so far"), "users": ("now", "so far")}


@dataclass
class FleetView:
    common: View = field(default_factory=View)  # the filter, the message and the playback
    page: FleetPage = "hosts"
    metric: int = 0
    sorts: dict[str, str] = field(default_factory=lambda: {page: names[0] for page, names in SORTS.items()})
    orders: dict[str, list[str]] = field(default_factory=dict)  # of each page's rows, as they were last sorted
    selected: dict[str, str] = field(default_factory=dict)  # by page, once the user has moved; until then, the first
    scrolls: dict[str, int] = field(default_factory=dict)
    is_held: bool = False  # the user is choosing, so no row may move
    is_screen: bool = True  # and not text
    column_rows: int = 0  # of the map as it was last drawn

    def ordered(self, page: str, keys: list[str]) -> list[str]:
        """Takes the rows as they sort now. The selected one keeps its place."""
        before, chosen, present = self.orders.get(page, []), self.selected.get(page), set(keys)
        if self.is_held:
            keys = list(dict.fromkeys([*(key for key in before if key in present), *keys]))
        elif chosen in present and chosen in before:
            keys = [key for key in keys if key != chosen]
            keys.insert(before.index(chosen), chosen)
        if chosen in before and chosen not in present and keys:
            self.selected[page] = keys[min(before.index(chosen), len(keys) - 1)]
        self.orders[page] = keys
        return keys

    def position(self, page: str) -> int:
        order, chosen = self.orders.get(page, []), self.selected.get(page)
        return order.index(chosen) if chosen in order else 0

    def chosen(self, page: str) -> str | None:
        return order[self.position(page)] if (order := self.orders.get(page)) else None

    def is_marked(self, page: str, key: str) -> bool:
        return self.is_screen and self.page == page and key == self.chosen(page)

    def scroll_to(self, page: str, first: int, last: int, shown: int, length: int) -> int:
        """Just enough to have those in sight."""
        scroll = min(max(self.scrolls.get(page, 0), last - shown + 1), first)
        self.scrolls[page] = max(min(scroll, length - shown), 0)
        return self.scrolls[page]

    def matches(self, *facts: object) -> bool:
        text = " ".join(str(fact) for fact in facts if fact).casefold()
        return all(word in text for word in self.common.filter.casefold().split())
