"""Put a range around a predicted speed, and list the features of a layout that no measurement covers."""

from collections.abc import Iterable, Mapping
from math import exp, hypot, inf, log
from typing import NamedTuple

from gputop.commands.plan.communication_time import link_between
from gputop.commands.plan.layout import Layout, cluster_gbits
from gputop.commands.plan.step_time import SpeedModel
from gputop.estimate.models.shape import Shape
from gputop.estimate.ranges import Estimate
from gputop.estimate.training.coefficients import Spread

MEASURED_CARDS = ("a100-sxm4-40gb", "a100-sxm4-80gb", "h100-sxm5-80gb")  # those of the published LLM runs
# The spreads below are assumed, not fitted. Code is more often slower than a model of it than faster.
UNTUNED_CODE_SPREAD = Spread(0.1, 0)  # the published runs are all of one well-tuned trainer
REPEATED_RUN_SPREAD = Spread(0.02, 0.02)  # for the layout of the calibration run itself
UNMEASURED_PCIE_SPREAD = Spread(log(2), 0)  # of the time of communication over PCIe, other than DDP's
UNMEASURED_SPREADS = {
    "tensor": Spread(0.2, 0.08),
    "pipeline": Spread(0.2, 0.05),
    "mixed": Spread(0.15, 0.05),
    "network": Spread(0.1, 0.03),
    "lora": Spread(0.35, 0.1),
    "experts": Spread(0.5, 0.1),
    "kernels": Spread(0.25, 0.15),
    "shape": Spread(0.08, 0.08),  # of a model that is known only by its size
}
UNMEASURED_IN_WORDS = {
    "card": "LLM training on this card",
    "tensor": "tensor parallelism",
    "pipeline": "a pipeline",
    "mixed": "mixed GPU types",
    "network": "a network this slow",
    "lora": "LoRA",
    "experts": "a mixture of experts",
    "kernels": "32-bit precision, eager or linear attention, or an encoder",
}
JOB_FEATURES = ("lora", "experts", "kernels", "shape")  # the same in every layout, so a calibration run measures them


class SpeedEstimate(NamedTuple):
    """A layout's predicted speed, with what the user should know about its reliability."""

    tokens_per_s: Estimate
    communication_share: float  # of a step
    unmeasured: tuple[str, ...]  # keys of UNMEASURED_IN_WORDS


def slowest_link(layout: Layout) -> str:
    """Return the slowest link that the layout uses between the GPUs of a machine."""
    links = {link_between(node, min(layout.recipe.gpus, node.gpus)) for node in layout.nodes}
    return next(link for link in ("host", "pcie", "nvlink") if link in links)  # "host" is PCIe without peer-to-peer


def spread_from_communication(spread: Spread, share: float) -> Spread:
    """Convert the error range of the communication's time into that of the whole step, of which it takes `share`.

    A Spread holds the natural logarithms of how many times slower and faster than predicted something may be.
    """
    longest_step = 1 + share * (exp(spread.slower) - 1)
    shortest_step = 1 - share * (1 - exp(-spread.faster))
    return Spread(slower=log(longest_step), faster=-log(shortest_step))


def range_around(value: float, spreads: Iterable[Spread]) -> Estimate:
    """Return a speed with its range, given independent errors as logarithms, which therefore add in quadrature."""
    slower, faster = (hypot(*side) for side in zip(*spreads))
    return Estimate(value, value * exp(-slower), value * exp(faster))


def _unmeasured_features(shape: Shape, layout: Layout, calibration: Layout | None) -> list[str]:
    """Name the features of this job and layout for which the speed model was never checked against a real run.

    `calibration` is the layout of the user's own timed run, if there is one. It covers its GPU type and, if it had the
    same precision, the features that belong to the job and not to its layout.
    """
    recipe, cards = layout.recipe, {node.card.id for node in layout.nodes}
    calibrated_cards = [node.card.id for node in calibration.nodes] if calibration else []
    has_slow_network = any(node.network_gbits < (cluster_gbits(node.card) or inf) for node in layout.nodes)
    has_other_layers = any((not shape.causal, shape.encoder_layers, shape.recurrent, recipe.images))
    has_feature = {
        "card": not cards <= {*MEASURED_CARDS, *calibrated_cards},
        "tensor": recipe.tensor > 1,
        "pipeline": recipe.pipeline > 1,
        "mixed": len(cards) > 1,  # several GPU types
        "network": layout.machines > 1 and has_slow_network,
        "lora": recipe.mode != "train",
        "experts": shape.experts > 1,
        "kernels": recipe.precision in ("fp32", "tf32") or recipe.attention == "eager" or has_other_layers,
        "shape": shape.assumed,  # the dimensions were guessed from a size such as 7b
    }
    measured = JOB_FEATURES if calibration and calibration.recipe.precision == recipe.precision else ()
    return [feature for feature, applies in has_feature.items() if applies and feature not in measured]


def _prediction_spreads(
    fitted: Mapping[str, Spread], layout: Layout, calibration: Layout | None, communication_share: float
) -> list[Spread]:
    """Return the independent errors of the speed model for a layout, each as a range of slower and faster.

    `fitted` has the errors that were measured on published runs. `calibration` is the layout of the user's own timed
    run, if there is one. The errors are smaller on that run's GPU type, and smallest for that very layout.
    """
    recipe, link = layout.recipe, slowest_link(layout)
    is_same_card = calibration is not None and all(node.card == calibration.nodes[0].card for node in layout.nodes)
    if calibration and is_same_card and calibration.recipe == recipe:
        return [REPEATED_RUN_SPREAD]
    spreads = [
        fitted["calibrated" if is_same_card else "model"],
        spread_from_communication(fitted[link], communication_share),
    ]
    is_plain_ddp = recipe.sharding == "ddp" and recipe.gpus == recipe.data
    if link != "nvlink" and not is_plain_ddp:
        spreads.append(spread_from_communication(UNMEASURED_PCIE_SPREAD, communication_share))
    if calibration is None:
        spreads.append(UNTUNED_CODE_SPREAD)
    return spreads


def estimate_speed(speed_model: SpeedModel, layout: Layout, calibration: Layout | None = None) -> SpeedEstimate:
    """Return a layout's speed with its range, which widens for each feature that no measured run had.

    `calibration` is the layout of the user's own timed run, if one was used to calibrate the speed model.
    """
    fitted, share = speed_model.coefficients.spreads, speed_model.communication_share(layout)
    features = _unmeasured_features(speed_model.shape, layout, calibration)
    spreads = [fitted["card"] if feature == "card" else UNMEASURED_SPREADS[feature] for feature in features]
    spreads += _prediction_spreads(fitted, layout, calibration, share)
    reported = tuple(feature for feature in features if feature in UNMEASURED_IN_WORDS)
    return SpeedEstimate(range_around(speed_model.tokens_per_s(layout), spreads), share, reported)
