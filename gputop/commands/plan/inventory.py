"""An inventory: the machines that the user has, from a YAML file."""

from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from gputop.catalog import Card, Catalog, Price
from gputop.commands.plan.nodes import ETHERNET_GBITS, LINKS, Node, usual_link
from gputop.errors import GputopError
from gputop.yamlfile import TEXT, Kind, YamlFile, number_between, one_of

MOST_IN_A_NODE, MOST_NODES = 72, 2048  # the first is a rack of GB200s


def _whole(most: int) -> Kind:
    return Kind(f"a whole number from 1 to {most}", lambda v: type(v) in (int, float) and v in range(1, most + 1))


_TOP_KEYS = {
    "nodes": Kind("a list of machines, each beginning with `- gpu:`", lambda v: type(v) is list and bool(v)),
    "network_gbits": number_between(0.01, 10**5),
}
_NODE_KEYS = {
    "gpu": Kind("a GPU of `gputop catalog`", lambda v: TEXT.accepts(v) or type(v) is int),
    "gpus": _whole(MOST_IN_A_NODE),
    "count": _whole(MOST_NODES),
    "price": number_between(0.001, 10**4),
    "node_price": number_between(0.001, 10**6),
    "link": Kind(one_of(*LINKS).description, lambda v: type(v) is str and v.lower() in LINKS),
    "network_gbits": _TOP_KEYS["network_gbits"],
    "name": Kind("a name", lambda v: type(v) not in (list, dict)),  # for the reader of the file
}


def link_problem(card: Card, link: str) -> str | None:
    if link in ("nvlink", "bridge") and not card.nvlink_gbs:
        return f"the {card.label} has no NVLink. Its link is {usual_link(card)}."
    return None


def linked(card: Card, link: str | None) -> str:
    """A card in a slot has NVLink only as a bridge."""
    return "bridge" if link == "nvlink" and card.needs_nvlink_bridge else link or usual_link(card)


def _lines_of_nodes(text: str) -> list[dict[str, int]]:
    """For each node, the line of each of its keys; and under "", of its beginning."""
    top: Any = yaml.compose(text, yaml.CSafeLoader)
    listed = [value.value for key, value in top.value if key.value == "nodes"]
    return [
        {"": item.start_mark.line + 1}
        | {str(key.value): key.start_mark.line + 1 for key, _ in (item.value if item.id == "mapping" else ())}
        for item in (listed[-1] if listed else ())
    ]


def read_inventory(path: Path, catalog: Catalog, network_gbits: float | None) -> tuple[list[Node], bool]:
    """Machines that are alike are counted together. The flag says whether every network was stated."""
    if not path.is_file():
        raise GputopError("bad-inventory", f"{path}: no such file.")
    file = YamlFile(path, "bad-inventory", is_named_by_user=True)
    top = file.checked(file.entries, _TOP_KEYS, required=("nodes",))
    counts, stated, places = Counter[Node](), True, _lines_of_nodes(file.text)
    if len(places) != len(top["nodes"]):
        raise file.error("nodes must be written out, and not merged in.")
    for entry, lines in zip(top["nodes"], places):
        where = {key: f"line {lines.get(key, lines[''])}" for key in (*lines, *_NODE_KEYS)}
        for key, value in entry.items() if type(entry) is dict else ():
            file.checked({key: value}, _NODE_KEYS, where.get(str(key), where[""]))
        keys = file.checked(entry, _NODE_KEYS, where[""], required=("gpu", "gpus"))
        try:
            card = catalog.one(str(keys["gpu"]))
        except GputopError as error:
            raise file.error(f"{where['gpu']}: {error}") from None
        link, gpus = keys.get("link", "").lower(), int(keys["gpus"])
        if problem := link_problem(card, link):
            raise file.error(f"{where['link']}: {problem}")
        if "price" in keys and "node_price" in keys:
            raise file.error(f"{where['node_price']}: give price or node_price, not both.")
        usd = keys.get("price") or keys.get("node_price", 0) / gpus
        gbits = keys.get("network_gbits") or network_gbits or top.get("network_gbits")
        stated &= bool(gbits)
        rest = linked(card, link), gbits or ETHERNET_GBITS, Price(usd) if usd else None, "node_price" in keys
        counts[Node(card, gpus, 1, *rest)] += int(keys.get("count", 1))
    return [node._replace(copies=count) for node, count in counts.items()], stated
