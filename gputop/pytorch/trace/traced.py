"""What is asked of the tracer, and what it answers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gputop.errors import GputopError
from gputop.estimate.memory.peak import Memory
from gputop.estimate.models.shape import Shape

ReportProgress = Callable[[float | None, str], None]  # the share that is done, and what is going on


class ModelSource(NamedTuple):
    """Where the model to trace comes from.

    That is a user's function, or else the class in transformers for a config, or else a generic transformer that is
    built from the dimensions in `shape`.
    """

    config: Mapping[str, Any] | None = None
    shape: Shape | None = None
    function: str | None = None  # file.py:function
    input_shape: tuple[int, ...] | None = None  # of one sample, without the batch
    input_dtype: str | None = None  # as torch names it


class BuiltModel(NamedTuple):
    """What transformers makes of a config, before anything is run."""

    config: dict[str, Any]  # with every default filled in, and the class that was built as its architecture
    parameters: int


class Traced(NamedTuple):
    """The result of tracing one step on one GPU, with nothing sharded."""

    phases: dict[str, Memory]  # the peak of each: forward, loss, backward and optimizer; or prefill and decode
    parameters: int
    trainable_parameters: int
    flops: float  # of the products in one forward and backward pass, or one prefill
    what: str  # as in "LlamaForCausalLM, 3 of 32 layers"
    kind: str  # "transformers", "stand-in" or "function"
    notes: tuple[str, ...] = ()  # what was assumed, as sentences
    reads_tokens: bool = True  # if not, the recipe's length played no part
    layers: int = 1
    kept_cache_bytes: float = 0  # in generation, at the last token

    @property
    def memory(self) -> Memory:
        """Return the memory of the phase with the highest peak."""
        return max(self.phases.values(), key=sum)


class TorchMissingError(GputopError):
    """PyTorch is not installed, or cannot be imported."""

    def __init__(self, message: str = "Tracing needs PyTorch: pip install torch") -> None:
        super().__init__("torch_missing", message)


class UntraceableError(GputopError):
    """The model cannot be built or traced. The message says why."""

    def __init__(self, message: str) -> None:
        super().__init__("untraceable", message)
