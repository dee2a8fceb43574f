"""One host of a recording."""

from collections.abc import Iterator
from itertools import takewhile

from gputop.errors import GputopError
from gputop.recording.recording import Recording, host_listing, no_such_host
from gputop.samples import Sample
from gputop.units import natural_order

HOST_SEARCH_S = 60  # only this much of a recording is searched for host names, so that an error comes at once


class OneHost:
    """A view of a recording of several hosts that holds only one host's samples."""

    def __init__(self, whole: Recording, name: str | None, skips_other_hosts: bool) -> None:
        self._whole, self._name, self._skips_other_hosts = whole, name, skips_other_hosts
        self.origin, self.notes = whole.origin._replace(fleet=False), whole.notes

    @classmethod
    def of(cls, whole: Recording, name: str | None) -> "OneHost":
        """Return the named host or, without a name, the only host. Raise GputopError if there is no such host."""
        if name is None:
            names = first_hosts(whole)
            if len(names) > 1:
                raise _several_hosts(names)
            return cls(whole, names[0] if names else None, skips_other_hosts=False)
        chosen = cls(whole, name, skips_other_hosts=True)
        if next(chosen.samples(), None) is None:
            raise no_such_host(name, first_hosts(whole))
        return chosen

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        """Yield the host's samples after `after_s`, leaving out those in which it had not answered and has no GPUs.

        If the user named no host and a second one turns up, raise GputopError.
        """
        try:
            for sample in self._whole.samples(after_s):
                if sample.host.name != self._name:
                    if not self._skips_other_hosts:
                        raise _several_hosts([name for name in (self._name, sample.host.name) if name])
                elif sample.gpus or sample.host.status == "ok":
                    yield sample
        finally:
            self.notes = self._whole.notes

    def end_s(self) -> float:
        return self._whole.end_s()

    def read_share(self) -> float | None:
        return self._whole.read_share()


def first_hosts(whole: Recording, within_s: float = HOST_SEARCH_S) -> list[str]:
    """Return the sorted names of the hosts that appear within `within_s` of the recording's start."""
    samples = whole.samples()
    if (first := next(samples, None)) is None:
        return []
    early = takewhile(lambda sample: sample.time_s <= first.time_s + within_s, samples)
    return sorted({sample.host.name for sample in (first, *early) if sample.host.name}, key=natural_order)


def _several_hosts(names: list[str]) -> GputopError:
    return GputopError("several-hosts", f"This takes one host. Give --host with one of: {host_listing(names)}.")
