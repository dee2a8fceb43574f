"""Read and check the YAML files that people edit, such as the config and the catalog."""

import math
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gputop.errors import GputopError


class ValueKind(NamedTuple):
    """The values that a key may hold: a description for error messages, and a test."""

    description: str
    accepts: Callable[[Any], bool]


def number_between(low: float, high: float) -> ValueKind:
    """Return a validator for a number from `low` to `high`, both included."""
    return ValueKind(f"a number from {low:g} to {high:g}", lambda value: _is_number(value) and low <= value <= high)


def one_of(*choices: str) -> ValueKind:
    """Return a validator that accepts only these words."""
    return ValueKind("one of " + ", ".join(choices), lambda value: value in choices)


def list_of(item_kind: ValueKind) -> ValueKind:
    """Return a validator for a list whose items all pass the validator `item_kind`."""
    description = f"a list, each item {item_kind.description}"
    return ValueKind(description, lambda value: type(value) is list and all(map(item_kind.accepts, value)))


def _is_number(value: Any) -> bool:
    """Return whether the value is an int or a float. `isinstance` would also accept true and false."""
    return type(value) in (int, float)


def _is_command(value: Any) -> bool:
    """Return whether the value is a non-empty string, or list of strings, that can be passed to a program."""
    words = value if type(value) is list else [value]
    return bool(value) and all(type(word) is str and "\0" not in word for word in words)


TEXT = ValueKind("text", lambda value: type(value) is str and value.isprintable())
SWITCH = ValueKind("true or false", lambda value: type(value) is bool)
POSITIVE = ValueKind("a number above 0", lambda value: _is_number(value) and 0 < value < math.inf)
FULL_PATH = ValueKind(
    "a path that starts with / or ~/", lambda value: TEXT.accepts(value) and value.startswith(("/", "~/"))
)
COMMAND = ValueKind("a shell command, or a list of a program and its arguments with any numbers in quotes", _is_command)


def did_you_mean(word: object, choices: Collection[str]) -> str:
    """Return " Did you mean …?" to append to an error message, or "" if no choice is close to `word`."""
    import difflib

    close_choices = difflib.get_close_matches(str(word), choices, n=3)
    return f" Did you mean {' or '.join(close_choices)}?" if close_choices else ""


class YamlFile:
    """A YAML file that holds one mapping, which is in `entries`. A file that is absent or empty has no entries."""

    def __init__(self, path: Path, error_code: str, is_named_by_user: bool = False) -> None:
        """Read the file. Unless the user gave the path, a file that ends in .yml is accepted in place of .yaml."""
        self._path = path
        self._error_code = error_code
        self.text = ""
        # Unlike Path.exists, os.path.exists does not raise for a home that cannot be entered, as in `docker run -u`.
        if not is_named_by_user and os.path.exists(yml_path := path.with_suffix(".yml")):
            if os.path.exists(path) and not path.samefile(yml_path):
                raise self.error(f"{yml_path.name} is beside it, and only one of them can hold. Merge them.")
            self._path = yml_path
        document = self._parse() if os.path.exists(self._path) else None
        self.entries = {} if document is None else self._as_mapping(document, "")

    def _parse(self) -> object:
        """Read the file into `text`, and return the parsed document. Raise an error if either step fails."""
        import yaml  # imported late, because it is slow and most users have no file

        from gputop.yaml_loader import Loader, describe_syntax_error, read_text

        try:
            self.text = read_text(self._path)
            return yaml.load(self.text, Loader)
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            raise self.error(describe_syntax_error(error, self.text)) from None
        except (yaml.YAMLError, ValueError) as error:
            raise self.error(f"not valid YAML: {str(error).splitlines()[0]}.") from None

    def error(self, problem: str) -> GputopError:
        """Return an error that names this file and the problem."""
        return GputopError(self._error_code, f"{self._path}: {problem}")

    def _as_mapping(self, value: object, prefix: str) -> dict[str, Any]:
        """Return `value` with its keys as text. If it is no mapping, raise an error that starts with `prefix`."""
        if not isinstance(value, dict):
            raise self.error(f"{prefix}expected `key: value` lines, not {value!r:.60}.")
        return {str(key): item for key, item in value.items()}

    def checked(
        self, value: object, kind_by_key: Mapping[str, ValueKind], where: str = "", required: Collection[str] = ()
    ) -> dict[str, Any]:
        """Return the mapping `value` without its empty keys, and with its lists as tuples.

        Raise an error if a key is not in `kind_by_key`, holds the wrong kind of value, or is `required` and missing.
        `where` names the mapping's place in the file for that error.
        """
        prefix = f"{where}: " if where else ""
        mapping = {key: item for key, item in self._as_mapping(value, prefix).items() if item is not None}
        for key, item in mapping.items():
            self._check_entry(key, item, kind_by_key, prefix)
        for key in required:
            if key not in mapping:
                raise self.error(f"{prefix}{key} is missing.")
        return lists_as_tuples(mapping)

    def _check_entry(self, key: str, value: object, kind_by_key: Mapping[str, ValueKind], prefix: str) -> None:
        """Raise an error that starts with `prefix` if the key is unknown, or its value is of the wrong kind."""
        if key not in kind_by_key:
            hint = did_you_mean(key, kind_by_key) or f" The keys are {', '.join(kind_by_key)}."
            raise self.error(f"{prefix}unknown key {key!r}.{hint}")
        if not kind_by_key[key].accepts(value):
            raise self.error(f"{prefix}{key} must be {kind_by_key[key].description}, not {value!r:.60}.")


def lists_as_tuples(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Return the mapping with each value that is a list turned into a tuple, for the fields of a frozen record."""
    return {key: tuple(value) if type(value) is list else value for key, value in mapping.items()}
