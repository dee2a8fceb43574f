"""Counts the padding in attention masks. Only masks on the CPU are read, so that nothing waits for a GPU."""

from __future__ import annotations

from collections import Counter
from typing import Any

from .attributes import instance_dict, is_instance

# The first batches are all counted, and then one in every few. That number is prime, so it keeps time with no loop.
FIRST_BATCHES, THEN_EVERY = 64, 17
MASK_DTYPES = ("torch.int64", "torch.int32", "torch.int8", "torch.uint8", "torch.bool")  # a float mask may be additive


class PaddingCounter:
    """The padding in the batches from one source: the DataLoaders, or the model's inputs."""

    def __init__(self) -> None:
        self.batches = 0
        self.counts: Counter[str] = Counter()  # by their names in the report

    def is_due(self) -> bool:
        """Note another batch, and say whether to count its padding."""
        self.batches += 1
        return self.batches <= FIRST_BATCHES or self.batches % THEN_EVERY == 0

    def count(self, torch: Any, batch: Any) -> None:
        """Add the padding of a batch, if it is a mapping with an "attention_mask" of sequences by tokens."""
        fields = batch if is_instance(batch, dict) else instance_dict(batch).get("data")  # as in a BatchEncoding
        mask: Any = dict.get(fields, "attention_mask") if is_instance(fields, dict) else None  # type: ignore[arg-type]
        if type(mask) is not torch.Tensor or not _is_plain_mask(torch, mask):
            return
        lengths, tokens = torch.count_nonzero(mask, dim=1).tolist(), mask.numel()
        self.counts["mask_tokens"] += tokens
        self.counts["padding_tokens"] += tokens - sum(lengths)
        self.counts["excess_padding_tokens"] += tokens - len(lengths) * max(lengths)


def _is_plain_mask(torch: Any, mask: Any) -> bool:
    """Say whether a tensor is a matrix of whole numbers on the CPU, whose values can be read without side effects."""
    is_dense = mask.device.type == "cpu" and mask.layout is torch.strided and not mask.is_nested
    is_traced = torch._C._get_tracing_state() or torch._C._functorch.is_functorch_wrapped_tensor(mask)
    return bool(is_dense and not is_traced and mask.ndim == 2 and mask.numel() and str(mask.dtype) in MASK_DTYPES)
