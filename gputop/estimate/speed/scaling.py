"""The same job on fewer or more GPUs of one host, with the batch of each GPU unchanged."""

from collections.abc import Mapping

from gputop.catalog import Card
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.fitted import FITTED
from gputop.estimate.speed.workload import Workload


def scaling_class(card: Card, work: Workload) -> str:
    """GeForce cards have no peer-to-peer transfers, so their gradients go through the host."""
    if work.kind and work.generates:
        return work.kind
    return "desktop" if card.desktop else "server"


def scaling_speedup(
    card: Card, gpus: int, to_gpus: int, work: Workload, exponents: Mapping[str, Estimate] = FITTED.scaling
) -> Estimate:
    """Of the total throughput."""
    exponent = exponents[scaling_class(card, work)]
    if work.generates:  # the published runs split the layers of one stream; replicas would scale in full
        exponent = exponent._replace(high=1)
    value, *ends = ((to_gpus / gpus) ** each for each in exponent)
    return Estimate(value, min(ends), max(ends))
