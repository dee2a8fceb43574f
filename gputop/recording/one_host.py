"""One host of a recording."""

from collections.abc import Iterator
from itertools import takewhile

from gputop.errors import GputopError
from gputop.recording.recording import Recording, host_listing, no_such_host
from gputop.samples import Sample
from gputop.units import natural_order

ROLL_CALL_S = 60  # in which the hosts of a recording are looked for, to refuse or list them at once


class OneHost:
    def __init__(self, whole: Recording, name: str | None, is_chosen: bool) -> None:
        self._whole, self._name, self._is_chosen = whole, name, is_chosen
        self.origin, self.notes = whole.origin._replace(fleet=False), whole.notes

    @classmethod
    def of(cls, whole: Recording, name: str | None) -> "OneHost":
        """Without a name, its only host."""
        if name is None and len(names := first_hosts(whole)) > 1:
            raise _several_hosts(names)
        chosen = cls(whole, next(iter(names), None) if name is None else name, is_chosen=name is not None)
        if name is not None and next(chosen.samples(), None) is None:
            raise no_such_host(name, first_hosts(whole))
        return chosen

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        try:
            for sample in self._whole.samples(after_s):
                if sample.host.name != self._name and not self._is_chosen:
                    raise _several_hosts([name for name in (self._name, sample.host.name) if name])
                if sample.host.name == self._name and (sample.gpus or sample.host.status == "ok"):
                    yield sample
        finally:
            self.notes = self._whole.notes

    def end_s(self) -> float:
        return self._whole.end_s()

    def read_share(self) -> float | None:
        return self._whole.read_share()


def first_hosts(whole: Recording, within_s: float = ROLL_CALL_S) -> list[str]:
    samples = whole.samples()
    if (first := next(samples, None)) is None:
        return []
    early = takewhile(lambda sample: sample.time_s <= first.time_s + within_s, samples)
    return sorted({sample.host.name for sample in (first, *early) if sample.host.name}, key=natural_order)


def _several_hosts(names: list[str]) -> GputopError:
    return GputopError("several-hosts", f"This takes one host. Give --host with one of: {host_listing(names)}.")
