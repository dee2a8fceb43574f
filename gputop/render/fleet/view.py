"""What the user has chosen to look at in a fleet."""

from dataclasses import dataclass, field

from gputop.render.view import View

# Each page's sort orders. The first is the default.
SORTS = {"hosts": ("trouble", "waste", "name"), "jobs": ("now", "so far"), "users": ("now", "so far")}


@dataclass
class FleetView:
    """The choices that a fleet's map and tables are drawn by.

    The dictionaries are by page: "hosts", "jobs", "users" or "notices". Each row has a key, such as a host's name.
    """

    host_view: View = field(default_factory=View)  # has the filter and the banner
    page: str = "hosts"
    metric_index: int = 0  # of the metric that the map shows
    sorts: dict[str, str] = field(default_factory=lambda: {page: names[0] for page, names in SORTS.items()})
    orders: dict[str, list[str]] = field(default_factory=dict)  # the rows' keys, as they were last drawn
    selected: dict[str, str] = field(default_factory=dict)  # until the user moves, the first row is selected
    scrolls: dict[str, int] = field(default_factory=dict)
    is_order_frozen: bool = False  # the user is choosing a row, so none may move
    is_screen: bool = True  # False for printed text, which shows no selection
    tiles_per_column: int = 0  # on the map as it was last drawn; 0 if it had rows instead of tiles

    def stable_order(self, page: str, keys: list[str]) -> list[str]:
        """Return the order in which to draw a page's rows, and remember it. `keys` name the rows, freshly sorted.

        So that a row does not move from under the user, the selected row keeps its last position, and so do all rows
        while the order is frozen. If the selected row is gone, the one that takes its position is selected.
        """
        previous, selected, present = self.orders.get(page, []), self.selected.get(page), set(keys)
        if self.is_order_frozen:
            keys = list(dict.fromkeys([*(key for key in previous if key in present), *keys]))
        if selected is not None and selected in previous and keys:
            position = previous.index(selected)
            if selected not in present:
                self.selected[page] = keys[min(position, len(keys) - 1)]
            elif not self.is_order_frozen:
                keys = [key for key in keys if key != selected]
                keys.insert(position, selected)
        self.orders[page] = keys
        return keys

    def sort_from_scratch(self, page: str) -> None:
        """Forget where all rows were, so that none keeps its position, and select the page's first row."""
        self.orders.clear()
        self.selected.pop(page, None)

    def position(self, page: str) -> int:
        """Return the index of the page's selected row."""
        order, selected = self.orders.get(page, []), self.selected.get(page)
        return order.index(selected) if selected in order else 0

    def selected_key(self, page: str) -> str | None:
        """Return the key of the page's selected row, or None if it has no rows."""
        order = self.orders.get(page)
        return order[self.position(page)] if order else None

    def is_highlighted(self, page: str, key: str) -> bool:
        """Return whether to highlight a row: it is the selected one, on the page that is open."""
        return self.is_screen and self.page == page and key == self.selected_key(page)

    def scroll_to(self, page: str, index: int, visible_count: int, total_count: int) -> int:
        """Scroll a page's list just enough to show the item at `index`. Return the index of the first visible item."""
        scroll = min(max(self.scrolls.get(page, 0), index - visible_count + 1), index)
        self.scrolls[page] = max(min(scroll, total_count - visible_count), 0)
        return self.scrolls[page]

    def matches(self, *values: object) -> bool:
        """Return whether every word of the user's filter occurs somewhere in the values, ignoring case."""
        text = " ".join(str(value) for value in values if value).casefold()
        return all(word in text for word in self.host_view.filter.casefold().split())
