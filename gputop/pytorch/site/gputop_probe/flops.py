"""FLOPs are not counted yet."""

from __future__ import annotations

from typing import Any


class Flops:
    def keep(self, *_: Any) -> Any:
        return None

    def count(self, *_: Any) -> None:
        return None

    def total(self, *_: Any) -> float | None:
        return None

    def mostly_convolves(self, *_: Any) -> bool:
        return False
