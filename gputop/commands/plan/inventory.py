"""Read an inventory, which is a YAML file that lists the machines that the user has."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gputop.catalog import Catalog, Price
from gputop.commands.plan.layout import ETHERNET_GBITS, LINKS, Node, link_problem, resolved_link
from gputop.errors import GputopError
from gputop.yamlfile import TEXT, ValueKind, YamlFile, number_between, one_of

MOST_GPUS_IN_A_NODE = 72  # a rack of GB200s
MOST_NODES = 2048


def _whole_number_up_to(most: int) -> ValueKind:
    return ValueKind(
        f"a whole number from 1 to {most}", lambda value: type(value) in (int, float) and value in range(1, most + 1)
    )


_TOP_KEYS = {
    "nodes": ValueKind(
        "a list of machines, each beginning with `- gpu:`", lambda value: type(value) is list and bool(value)
    ),
    "network_gbits": number_between(0.01, 10**5),
}
_NODE_KEYS = {
    "gpu": ValueKind("a GPU of `gputop catalog`", lambda value: TEXT.accepts(value) or type(value) is int),
    "gpus": _whole_number_up_to(MOST_GPUS_IN_A_NODE),
    "count": _whole_number_up_to(MOST_NODES),
    "price": number_between(0.001, 10**4),
    "node_price": number_between(0.001, 10**6),
    "link": ValueKind(one_of(*LINKS).description, lambda value: type(value) is str and value.lower() in LINKS),
    "network_gbits": _TOP_KEYS["network_gbits"],
    "name": ValueKind("a name", lambda value: type(value) not in (list, dict)),  # only a label: gputop ignores it
}


class _EntryLines(NamedTuple):
    """Where one entry of `nodes` stands in the file, for error messages."""

    start: int
    by_key: dict[str, int]

    def where(self, key: object = None) -> str:
        """Return the line of a key as "line 7", or the entry's first line if it has no such key."""
        return f"line {self.by_key.get(str(key), self.start)}"


def _entry_lines(text: str) -> list[_EntryLines]:
    """Return the line numbers of each entry that is written out under `nodes`."""
    document: Any = yaml.compose(text, yaml.CSafeLoader)
    entries = {str(key.value): value.value for key, value in document.value}.get("nodes", ())
    lines = []
    for entry in entries:
        pairs = entry.value if entry.id == "mapping" else ()
        by_key = {str(key.value): key.start_mark.line + 1 for key, _ in pairs}
        lines.append(_EntryLines(entry.start_mark.line + 1, by_key))
    return lines


def _checked_entry(file: YamlFile, entry: Any, lines: _EntryLines) -> dict[str, Any]:
    """Return the keys of an entry, after checking each by itself so that an error names that key's line."""
    if isinstance(entry, dict):
        for key, value in entry.items():
            file.checked({key: value}, _NODE_KEYS, lines.where(key))
    return file.checked(entry, _NODE_KEYS, lines.where(), required=("gpu", "gpus"))


def _machine(file: YamlFile, keys: dict[str, Any], lines: _EntryLines, catalog: Catalog, gbits: float) -> Node:
    """Return one machine from the `keys` of an inventory's entry. `gbits` is its network's speed in Gbit/s.

    Raise GputopError for an unknown GPU, a link that it cannot have, or two prices.
    """
    try:
        card = catalog.one(str(keys["gpu"]))
    except GputopError as error:
        raise file.error(f"{lines.where('gpu')}: {error}") from None
    link, gpus = keys.get("link", "").lower(), int(keys["gpus"])
    if problem := link_problem(card, link):
        raise file.error(f"{lines.where('link')}: {problem}")
    if "price" in keys and "node_price" in keys:
        raise file.error(f"{lines.where('node_price')}: give price or node_price, not both.")
    usd_per_gpu = keys.get("price") or keys.get("node_price", 0) / gpus
    price = Price(usd_per_gpu) if usd_per_gpu else None
    return Node(card, gpus, 1, resolved_link(card, link), gbits, price, paid_whole="node_price" in keys)


def read_inventory(path: Path, catalog: Catalog, network_gbits: float | None) -> tuple[list[Node], bool]:
    """Read a YAML list of machines. Return each kind of machine with its count, and whether all had a network speed.

    A machine's own network speed wins over `network_gbits`, and that wins over the one at the top of the file.
    """
    if not path.is_file():
        raise GputopError("bad-inventory", f"{path}: no such file.")
    file = YamlFile(path, "bad-inventory", is_named_by_user=True)
    top = file.checked(file.entries, _TOP_KEYS, required=("nodes",))
    lines_of_entries = _entry_lines(file.text)
    if len(lines_of_entries) != len(top["nodes"]):
        raise file.error("nodes must be written out, and not merged in.")
    copies, every_network_is_given = Counter[Node](), True
    for entry, lines in zip(top["nodes"], lines_of_entries):
        keys = _checked_entry(file, entry, lines)
        gbits = keys.get("network_gbits") or network_gbits or top.get("network_gbits")
        if not gbits:
            gbits, every_network_is_given = ETHERNET_GBITS, False
        copies[_machine(file, keys, lines, catalog, gbits)] += int(keys.get("count", 1))
    return [node._replace(copies=count) for node, count in copies.items()], every_network_is_given
