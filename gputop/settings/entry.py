"""A key and its value, as one source of settings gives them."""

from typing import NamedTuple

NULL = "null"
UNREADABLE = "?"  # the text of a value that is set to something that gputop cannot work out


class Entry(NamedTuple):
    """One flag, override, config key or default."""

    path: str  # its key as it is written, with its parents: "data.batch-size"
    text: str | None  # its value. None for an option that the program takes, but whose default is unknown
    source: str
    place: str | None = None  # where to change it, or None if it cannot be changed
    form: str = ""  # as it is written there, with {} for its value. A switch that takes no value has no {}
    is_default: bool = False

    @property
    def key(self) -> str:
        """The path in the form that the tables use: "data.batch_size"."""
        return self.path.lower().replace("-", "_")

    @property
    def word(self) -> str | None:
        """The value in the form that the tables use: in lower case, and with one spelling of null."""
        if self.text is None:
            return None
        word = self.text.lower().removeprefix("torch.")
        return NULL if word in ("", "~", "none") else word

    @property
    def is_set(self) -> bool:
        """Whether it has a value other than null and false."""
        return self.word not in (None, NULL, "false")
