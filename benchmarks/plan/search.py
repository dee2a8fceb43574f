"""Time the search over 64 GPUs of several kinds, in CPU seconds. The exit status is 1 if one takes 5 s or more."""

import sys
import time

from gputop.catalog import Catalog
from gputop.commands.plan.layout import Node, usual_link
from gputop.commands.plan.search import search
from gputop.commands.plan.search_space import SearchSpace
from gputop.commands.plan.step_time import SpeedModel
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.sizes import shape_of_size

TARGET_S = 5
BOARDS = "h100-sxm5-80gb a100-sxm4-80gb a100-sxm4-40gb l40s"
# The cards, the GPUs in a machine, and its network in Gbit/s. The 64 are shared evenly between the cards.
MIXES = (
    ("h100-sxm5-80gb a100-sxm4-80gb", 8, 400),
    (BOARDS, 8, 25),
    ("rtx-4090 rtx-3090 rtx-a6000 l4", 4, 10),
    (f"{BOARDS} h200-sxm-141gb rtx-a6000 rtx-4090 a10", 2, 25),
)
MODELS = ("1b", "7b", "70b")


def main() -> int:
    catalog, slowest_s = Catalog(), 0.0
    print(f"| Kinds | GPUs a machine | Gbit/s | {' | '.join(MODELS)} |\n|{'--:|' * (3 + len(MODELS))}")
    for names, size, gbits in MIXES:
        cards, cells = [catalog.cards[name] for name in names.split()], []
        copies = 64 // len(cards) // size
        nodes = tuple(Node(card, size, copies, usual_link(card), gbits, catalog.price(card)) for card in cards)
        for shape in filter(None, map(shape_of_size, MODELS)):
            began_s = time.process_time()
            front = search(SearchSpace(Recipe(), nodes, 512), SpeedModel(shape))
            slowest_s = max(slowest_s, took_s := time.process_time() - began_s)
            cells.append(f"{took_s:.1f} s, {len(front)} layouts")
        print(f"| {len(cards)} | {size} | {gbits} | {' | '.join(cells)} |", flush=True)
    return int(slowest_s >= TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
