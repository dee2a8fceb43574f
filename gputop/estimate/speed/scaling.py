"""Predicts the speed of the same job on fewer or more GPUs of one host, with the batch of each GPU unchanged."""

from collections.abc import Mapping

from gputop.catalog import Card
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.fitted import FITTED
from gputop.estimate.speed.workload import Workload


def scaling_class(card: Card, work: Workload) -> str:
    """Return the key of the fitted exponent by which this job's throughput grows with the number of GPUs.

    An LLM that generates text has one for decoding and one for prefill. For other jobs, GeForce cards have their own,
    as they lack peer-to-peer transfers and send gradients through the host.
    """
    if work.kind and work.generates:
        return work.kind
    return "desktop" if card.desktop else "server"


def scaling_speedup(
    card: Card, gpus: int, to_gpus: int, work: Workload, exponents: Mapping[str, Estimate] = FITTED.scaling
) -> Estimate:
    """Return the total throughput on `to_gpus` GPUs, as a factor of that on `gpus`."""
    exponent = exponents[scaling_class(card, work)]
    # The published LLM runs split one model's layers among the GPUs. Independent replicas would scale linearly.
    if work.generates:
        exponent = exponent._replace(high=1)
    value, *ends = ((to_gpus / gpus) ** power for power in exponent)  # with fewer GPUs, the ends change places
    return Estimate(value, min(ends), max(ends))
