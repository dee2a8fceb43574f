"""Parse and write PromQL label matchers. The user's text is parsed and quoted anew, so it cannot inject PromQL."""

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
    """A condition on one label, such as pod=~"train-.*"."""

    label: str
    operator: str
    value: str

    def __str__(self) -> str:
        """Return the matcher as PromQL, whose strings accept all of JSON's escapes."""
        value = self.value.encode(errors="replace").decode()  # replaces what is not valid Unicode
        return f"{self.label}{self.operator}{json.dumps(value, ensure_ascii=False)}"


def parse_selector(text: str) -> list[Matcher]:
    """Parse one or more matchers as in PromQL. The braces are optional, and so are quotes, which a shell may remove."""
    rest = text.strip()
    if rest.startswith("{") and rest.endswith("}"):
        rest = rest[1:-1].strip()
    matchers: list[Matcher] = []
    while rest or not matchers:
        match = _MATCHER.match(rest)
        if not match or match["label"] == "__name__":
            example = """'namespace="ml",pod=~"train-.*"'"""
            raise GputopError("usage", f"--selector takes label matchers, such as {example}, not {rest!r:.80}.")
        value = match["raw"] or match["bare"] or _unescape(match["double"] or match["single"] or "")
        matchers.append(Matcher(match["label"], match["operator"], value))
        rest = rest[match.end() :].strip()
    return matchers


def _unescape(text: str) -> str:
    """Resolve the escapes of a backslash, a quote and a newline. Others stay as they are, for a regular expression."""
    return _ESCAPED.sub(lambda match: "\n" if match[1] == "n" else match[1], text)


def promql_selector(metrics: Iterable[str], matchers: Iterable[Matcher]) -> str:
    """Return the PromQL that selects the series of any of the metrics which satisfy all the matchers."""
    names = "|".join(metrics)
    name_matcher = Matcher("__name__", "=~" if "|" in names else "=", names)
    return "{" + ",".join(map(str, (name_matcher, *matchers))) + "}"
