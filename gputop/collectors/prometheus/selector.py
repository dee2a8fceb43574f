"""Label matchers. The user's text is taken apart and quoted anew, so none of it can become part of a query."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from gputop.errors import GputopError

_MATCHER = re.compile(
    r"""\s*(?P<label>[A-Za-z_][A-Za-z0-9_]*)\s*(?P<operator>=~|!~|!=|=)\s*
    (?:"(?P<double>(?:[^"\\]|\\.)*)"|'(?P<single>(?:[^'\\]|\\.)*)'|`(?P<raw>[^`]*)`|(?P<bare>[^\s,"'`{}=~]+))
    \s*(?:,|\Z)""",
    re.VERBOSE,
)
_ESCAPED = re.compile(r"""\\([\\"'n])""")


class Matcher(NamedTuple):
    label: str
    operator: str
    value: str

    def __str__(self) -> str:
        value = self.value.encode(errors="replace").decode()
        return f"{self.label}{self.operator}{json.dumps(value, ensure_ascii=False)}"  # Go knows all of JSON's escapes


def parse_selector(text: str) -> list[Matcher]:
    """As in PromQL. The braces are optional, and so are quotes that a shell has eaten."""
    inner, matchers = text.strip(), list[Matcher]()
    inner = inner[1:-1].strip() if inner.startswith("{") and inner.endswith("}") else inner
    while inner or not matchers:
        if not (found := _MATCHER.match(inner)) or found["label"] == "__name__":
            example = """'namespace="ml",pod=~"train-.*"'"""
            raise GputopError("usage", f"--selector takes label matchers, such as {example}, not {inner!r:.80}.")
        quoted = _ESCAPED.sub(lambda each: each[1].replace("n", "\n"), found["double"] or found["single"] or "")
        matchers.append(Matcher(found["label"], found["operator"], found["raw"] or found["bare"] or quoted))
        inner = inner[found.end() :].strip()
    return matchers


def select(metrics: Iterable[str], matchers: Iterable[Matcher]) -> str:
    names = "|".join(metrics)
    return "{" + ",".join(map(str, (Matcher("__name__", "=~" if "|" in names else "=", names), *matchers))) + "}"
