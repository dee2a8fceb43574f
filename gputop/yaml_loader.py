"""Load YAML as people type it. PyYAML alone keeps the last of two equal keys, and reads 1e4 as text."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import webencodings
import yaml

# Text copied from a web page has no-break, thin and zero-width spaces, which YAML does not count as spaces.
_TO_PLAIN_SPACES = str.maketrans("\xa0\u2007\u2009\u202f", "    ", "\u200b")


def read_text(path: Path) -> str:
    """Return the file's text with plain spaces. It is read as UTF-8, unless a byte order mark says otherwise."""
    text, _encoding = webencodings.decode(path.read_bytes(), "utf-8")
    return str(text).translate(_TO_PLAIN_SPACES)


def describe_syntax_error(error: yaml.MarkedYAMLError, text: str) -> str:
    """Return a sentence on a parsing error in `text`. A tab on the same line is named as the likely cause."""
    error_lines = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
    lines_with_tabs = [index for index, line in enumerate(text.splitlines()) if index in error_lines and "\t" in line]
    if lines_with_tabs and not isinstance(error, yaml.constructor.ConstructorError):
        return f"line {lines_with_tabs[-1] + 1} has a tab, where YAML allows only spaces."
    place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
    return f"{place}not valid YAML: {error.problem}."


class Loader(yaml.CSafeLoader):
    """A safe loader that refuses repeated keys, and reads 1e4 as a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Build a mapping as PyYAML does, but raise an error if a key is given twice."""
        line_of_key: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":  # the merge key may repeat
                continue
            if key.value in line_of_key:
                problem = (
                    f"{key.value!r:.60} is given twice, first on line {line_of_key[key.value]}. "
                    "Remove one, or begin a new item of a list with `- `"
                )
                raise yaml.constructor.ConstructorError(problem=problem, problem_mark=key.start_mark)
            line_of_key[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


_NUMBER_WITH_EXPONENT = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
Loader.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER_WITH_EXPONENT, list("-+.0123456789"))
