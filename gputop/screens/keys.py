"""Declare the monitor's keys. The footer, the help page and the command palette are all built from these bindings."""

from collections.abc import Iterable
from functools import cache

from textual.binding import Binding
from textual.dom import DOMNode
from textual.keys import format_key

# The sections of the help page.
MOVING = Binding.Group("Move")
PAGES = Binding.Group("Pages")
GRAPHS = Binding.Group("GPUs and graphs")
JOBS = Binding.Group("Jobs")
HEAT_MAP = Binding.Group("Map and tables")
GENERAL = Binding.Group("General")
REPLAY = Binding.Group("Replay")
GROUP_ORDER = (MOVING, PAGES, GRAPHS, JOBS, HEAT_MAP, GENERAL, REPLAY)

_KEY_NAMES = {"up": "↑", "down": "↓", "left": "←", "right": "→", "escape": "Esc", "pageup": "PgUp", "pagedown": "PgDn"}


def bind(
    keys: str, action: str, help: str = "", group: Binding.Group = GENERAL, label: str = "", label_keys: str = ""
) -> Binding:
    """Return a binding of `keys`, which are Textual's names with commas between, to an action such as `move(1)`.

    `help` is its sentence on the help page and in the command palette; without one it is in neither. `label` is its
    word in the footer, which shows the first of the keys, or `label_keys` if that is given.

    Every binding has priority, so Textual runs it before it routes the next key. Otherwise keys that are typed
    quickly would go to a page that an earlier key is about to close.
    """
    return Binding(keys, action, label, key_display=label_keys or None, priority=True, tooltip=help, group=group)


def key_name(key: str) -> str:
    """Return a key as a user would write it: `ctrl+c` is "Ctrl-C", and `slash` is "/"."""
    if "+" in key:
        return "-".join(key_name(part).capitalize() for part in key.split("+"))
    if key in _KEY_NAMES:
        return _KEY_NAMES[key]
    character = format_key(key)
    return character if len(character) == 1 and character.isascii() else key.capitalize()


def declared_bindings(page_class: type[DOMNode]) -> list[Binding]:
    """Return the bindings that a page declares or inherits, with those of its base classes first."""
    own_classes = [base for base in reversed(page_class.__mro__) if not base.__module__.startswith("textual.")]
    return [binding for base in own_classes for binding in vars(base).get("BINDINGS", ())]


@cache
def bindings_by_key(page_class: type[DOMNode]) -> dict[str, Binding]:
    """Return a page's binding for each key. As in Textual, a subclass overrides its base."""
    return {binding.key: binding for binding in Binding.make_bindings(declared_bindings(page_class))}


def keys_by_help(bindings: Iterable[Binding]) -> dict[str, str]:
    """Return each help sentence of the bindings with the keys that it describes, such as {"Quit": "q Q Ctrl-C"}."""
    names: dict[str, list[str]] = {}
    for binding in Binding.make_bindings(bindings):
        if binding.tooltip:
            names.setdefault(binding.tooltip, []).append(key_name(binding.key))
    return {sentence: " ".join(dict.fromkeys(key_names)) for sentence, key_names in names.items()}


# This belongs to the app, so it also works while a filter is typed or the command palette is open.
INTERRUPT_KEY = bind("ctrl+c", "interrupt", "Quit")
