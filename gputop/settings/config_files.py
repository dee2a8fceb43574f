"""Read a YAML, JSON, TOML or Python config file as entries, each with its line."""

import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from gputop.settings.entry import UNREADABLE, Entry

if TYPE_CHECKING:
    import yaml

CONFIG_ENDINGS = (".yaml", ".yml", ".json", ".toml", ".py")
MAX_ENTRIES = 20_000  # YAML's aliases let a small file stand for billions of keys


@lru_cache(maxsize=16)  # a job is read several times while it starts
def read_config(name: str, text: str) -> Sequence[Entry] | None:
    """Return the entries of a config file, or None if it is not valid. `name` is how sources will call the file."""
    try:
        if name.lower().endswith(".py"):
            from gputop.settings.script import read_script

            script = read_script(name, text)
            return script.constants if script else None
        entries = _toml_entries(name, text) if name.lower().endswith(".toml") else _yaml_entries(name, text)
        found = list(islice(entries, MAX_ENTRIES))
    except (ValueError, RecursionError):
        return None
    return found if len(found) < MAX_ENTRIES else None


def key_form(name: str, key: str) -> str:
    """Return how a key is written in the config file of that name, with {} for its value."""
    if name.lower().endswith(".json"):
        return f'"{key}": {{}}'
    return f"{key} = {{}}" if name.lower().endswith((".toml", ".py")) else f"{key}: {{}}"


def _yaml_entries(name: str, text: str) -> Iterator[Entry]:
    """Return the entries of a YAML or JSON file. No tag is constructed, so any tag is allowed and none runs code."""
    import yaml

    class Loader(yaml.composer.Composer, yaml.CSafeLoader):
        """Composes in Python, since the composer in C overflows the stack on a deeply nested file."""

        def __init__(self, stream: str) -> None:
            yaml.CSafeLoader.__init__(self, stream)
            yaml.composer.Composer.__init__(self)

    try:
        root = Loader(text).get_single_node()
    except yaml.YAMLError as error:
        raise ValueError from error
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("a config is a mapping")
    return _mapping_entries(name, text.splitlines(), root, "")


def _mapping_entries(name: str, lines: list[str], mapping: "yaml.Node", parents: str) -> Iterator[Entry]:
    """Yield an entry for each key under a YAML mapping. Of two entries with one path, the later one counts."""
    merges_first = sorted(mapping.value, key=lambda pair: pair[0].value != "<<")
    for key, node in merges_first:
        if key.value == "<<":
            for merged in reversed(node.value) if node.id == "sequence" else [node]:
                yield Entry(f"{parents}<<", None, name)  # so that even empty merges count towards MAX_ENTRIES
                yield from _mapping_entries(name, lines, merged, parents) if merged.id == "mapping" else ()
        elif key.id == "scalar":
            place, form = f"{name}:{key.start_mark.line + 1}", key_form(name, key.value)
            line = lines[key.start_mark.line]
            if anchor := re.match(r"[^#&{]*: +(&\w+ )", line):  # other keys refer to it, so it must stay
                form = form.replace("{}", anchor[1] + "{}")
            indent = "" if mapping.flow_style else " " * key.start_mark.column  # type: ignore[attr-defined]
            yield Entry(parents + key.value, _text_of(node), place, place, indent + form)
            if node.id == "mapping":
                yield from _mapping_entries(name, lines, node, f"{parents}{key.value}.")


def _text_of(node: Any) -> str | None:
    """Return a YAML value as text: a list as its first item, and a mapping as None, since its keys say what it sets."""
    if node.id == "scalar":
        return str(node.value)
    if node.id == "mapping":
        return None
    if not node.value:
        return ""
    first = node.value[0].value
    return f"{first} …" if isinstance(first, str) else UNREADABLE


def _toml_entries(name: str, text: str) -> Iterator[Entry]:
    """Return the entries of a TOML file."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    # tomllib gives no line numbers, so they are found from the tables' headers and the keys at the starts of lines.
    line_numbers, table = {}, ""
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[+\s*([\w.-]+)\s*\]", line):
            table = f"{header[1]}."
        elif key := re.match(r"\s*([\w-]+)\s*=", line):
            line_numbers[table + key[1]] = number
    for path, value in _flattened(tomllib.loads(text), ""):
        place = f"{name}:{line_numbers[path]}" if path in line_numbers else name
        yield Entry(path, str(value), place, place, key_form(name, path.rpartition(".")[2]))


def _flattened(table: dict[str, Any], parents: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each key in nested dictionaries."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{parents}{key}.")
        else:
            yield parents + key, value
