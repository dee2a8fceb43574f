"""How far a speed may be off, and which parts of it rest on no measurement."""

from collections.abc import Iterable, Mapping
from math import exp, hypot, log
from typing import NamedTuple

from gputop.commands.plan.exchange import link_between
from gputop.commands.plan.nodes import Layout, cluster_gbits
from gputop.commands.plan.parameters import Spread
from gputop.commands.plan.step import Predictor
from gputop.estimate.models.shape import Shape
from gputop.estimate.ranges import Estimate

MEASURED_CARDS = ("a100-sxm4-40gb", "a100-sxm4-80gb", "h100-sxm5-80gb")  # those of the published LLM runs
# The rest of the widths are assumed. Code is more often slower than a model of it than faster.
UNTUNED = Spread(0.1, 0)  # the published runs are all of one well-tuned trainer
REPEATED = Spread(0.02, 0.02)  # the very run that calibrated, for longer
OVER_PCIE = Spread(log(2), 0)  # of the time of any exchange but DDP's, the only one that was measured there
UNMEASURED = {
    "tensor": Spread(0.2, 0.08),
    "pipeline": Spread(0.2, 0.05),
    "mixed": Spread(0.15, 0.05),
    "network": Spread(0.1, 0.03),
    "lora": Spread(0.35, 0.1),
    "experts": Spread(0.5, 0.1),
    "kernels": Spread(0.25, 0.15),
    "shape": Spread(0.08, 0.08),  # of a model that is known only by its size
}
MEANINGS = {
    "card": "LLM training on this card",
    "tensor": "tensor parallelism",
    "pipeline": "a pipeline",
    "mixed": "mixed GPU types",
    "network": "so slow a network",
    "lora": "LoRA",
    "experts": "a mixture of experts",
    "kernels": "32 bits, eager or linear attention, or an encoder",
}
OF_THE_JOB = ("lora", "experts", "kernels", "shape")  # the same in every layout, so that a real run settles them


class Speed(NamedTuple):
    tokens_per_s: Estimate
    exchange_share: float
    unmeasured: tuple[str, ...]  # keys of MEANINGS


def link_class(layout: Layout) -> str:
    """The worst link that it uses inside a machine."""
    links = {link_between(node, min(layout.recipe.gpus, node.gpus)) for node in layout.nodes}
    return next(link for link in ("host", "pcie", "nvlink") if link in links)


def exchange_spread(spread: Spread, share: float) -> Spread:
    """`spread` is of the time that the exchanges take."""
    return Spread(log(1 + share * (exp(spread.slower) - 1)), -log(1 - share * (1 - exp(-spread.faster))))


def around(value: float, spreads: Iterable[Spread]) -> Estimate:
    slower, faster = (hypot(*side) for side in zip(*spreads))
    return Estimate(value, value * exp(-slower), value * exp(faster))


def _unmeasured(shape: Shape, layout: Layout, run: Layout | None) -> Mapping[str, bool]:
    recipe, cards = layout.recipe, {node.card.id for node in layout.nodes}
    slow = any(node.network_gbits < (cluster_gbits(node.card) or float("inf")) for node in layout.nodes)
    has_other_layers = any((not shape.causal, shape.encoder_layers, shape.recurrent, recipe.images))
    found = {
        "card": not cards <= {*MEASURED_CARDS, *(node.card.id for node in (run.nodes if run else ()))},
        "tensor": recipe.tensor > 1,
        "pipeline": recipe.pipeline > 1,
        "mixed": len(cards) > 1,
        "network": layout.machines > 1 and slow,
        "lora": recipe.mode != "train",
        "experts": shape.experts > 1,
        "kernels": recipe.precision in ("fp32", "tf32") or recipe.attention == "eager" or has_other_layers,
        "shape": shape.assumed,
    }
    settled = OF_THE_JOB if run and run.recipe.precision == recipe.precision else ()
    return {name: applies for name, applies in found.items() if name not in settled}


def speed(predictor: Predictor, layout: Layout, run: Layout | None = None) -> Speed:
    """`run` is the layout that the predictor was calibrated on."""
    fitted, share = predictor.fit.spreads, predictor.exchange_share(layout)
    names = tuple(name for name, applies in _unmeasured(predictor.shape, layout, run).items() if applies)
    spreads = [fitted["card"] if name == "card" else UNMEASURED[name] for name in names]
    same_card = run is not None and {node.card for node in layout.nodes} == {run.nodes[0].card}
    if run and same_card and run.recipe == layout.recipe:
        spreads.append(REPEATED)
    else:
        spreads += [fitted["calibrated" if same_card else "model"], exchange_spread(fitted[link_class(layout)], share)]
        recipe = layout.recipe
        if link_class(layout) != "nvlink" and (recipe.sharding != "ddp" or recipe.gpus > recipe.data):
            spreads.append(exchange_spread(OVER_PCIE, share))
    if run is None:
        spreads.append(UNTUNED)
    return Speed(around(predictor.tokens_per_s(layout), spreads), share, tuple(n for n in names if n in MEANINGS))
