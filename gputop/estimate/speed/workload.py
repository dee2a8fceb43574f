"""The inputs of the speed estimator: a job, and what is to change."""

from typing import NamedTuple

from gputop.catalog import Card

KINDS = ("train", "infer", "llm-decode", "llm-prefill")
FAMILIES = ("cnn", "transformer", "recommender", "speech", "llm", "other")
FULL_SM_SHARE = 0.88  # SM activity of a published job that saturates an H100: kernels have tails


class Workload(NamedTuple):
    """What is known about a job. A field that is None is unknown, which widens the range of a prediction."""

    kind: str | None = None  # one of KINDS; taken to be training if unknown
    family: str | None = None  # one of FAMILIES
    precision: str | None = None
    batch: int | None = None
    util_pct: float | None = None
    sm_active_pct: float | None = None
    tensor_pct: float | None = None
    dram_pct: float | None = None
    memory_bus_pct: float | None = None
    power_w: float | None = None
    memory_bytes: float | None = None
    starved: bool | None = None  # its GPU is idle between steps, as when it waits for a loader

    @property
    def trains(self) -> bool:
        return self.kind in (None, "train")

    @property
    def generates(self) -> bool:
        """Whether the job is an LLM that generates text."""
        return self.kind in ("llm-decode", "llm-prefill")

    @property
    def load_pct(self) -> float | None:
        """How busy the GPU is. SM activity is preferred, as tiny kernels count in full toward utilization.

        SM activity is scaled up so that a saturated GPU, which reads only FULL_SM_SHARE, gives 100.
        """
        if self.sm_active_pct is None:
            return self.util_pct
        return min(self.sm_active_pct / FULL_SM_SHARE, self.util_pct or 100)

    @property
    def profile(self) -> str:
        """The key of the speed model's fitted parameters for this job: prefill or decoding, or else its family."""
        if self.kind and self.generates:
            return self.kind
        return "transformer" if self.family == "llm" else self.family or "unknown"


class Change(NamedTuple):
    """A change to how a job runs. A field that is None stays as it is."""

    card: Card | None = None
    precision: str | None = None
    batch_factor: float | None = None
    sevenths: int | None = None  # the size of a MIG slice, in sevenths of the GPU's SMs
