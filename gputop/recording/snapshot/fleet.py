"""Several hosts in one snapshot. Each line says which it is `on`, and leaves out what has not changed on that host."""

from typing import Any

from gputop.recording.snapshot.codec import MINUTE_S, Encoder, line_of
from gputop.recording.snapshot.decoder import Decoder
from gputop.samples import Origin, Sample

MAX_HOSTS, MAX_GPUS_IN_ALL = 2048, 16_384  # a fleet keeps a session for each host, and a history for each GPU


class FleetEncoder:
    """Turns the samples of several hosts into lines, with an `Encoder` for each host."""

    def __init__(self, header: bytes) -> None:
        self._header = header
        self._hosts: dict[str, Encoder] = {}
        self._minute_ends_s = 0.0

    def encode(self, sample: Sample) -> bytes:
        """Return the sample's JSON line, whose "on" key names its host.

        A line holds only what changed on that host, except that each host's first line in a minute holds everything.
        Only the minute's very first line starts with the "full" key, which is what readers search for when they seek.
        """
        name = sample.host.name or ""
        opens_minute = sample.time_s >= self._minute_ends_s
        if opens_minute:
            self._hosts, self._minute_ends_s = {}, sample.time_s + MINUTE_S
        if name not in self._hosts:
            self._hosts[name] = Encoder(self._header)
        line = self._hosts[name].changes(sample)
        leading_keys = {key: line[key] for key in ("full", "t", "header")} if opens_minute else {}
        return line_of(leading_keys | {"on": name} | line)


class FleetDecoder:
    """Turns the lines of a fleet's snapshot into samples, with a `Decoder` for each host."""

    def __init__(self, header: dict[str, Any]) -> None:
        self._header, self.origin = header, Decoder(header).origin
        self._hosts: dict[str, Decoder] = {}
        self._gpus: set[tuple[str, int]] = set()

    def decode(self, line: dict[str, Any]) -> Sample:
        """Return the line's sample. Raise ValueError if it names two hosts, or the fleet grows past the limits."""
        name = line["on"]
        if name not in self._hosts:
            if len(self._hosts) >= MAX_HOSTS:
                raise ValueError(f"it has over {MAX_HOSTS:,} hosts")
            self._hosts[name] = Decoder(self._header)
        if "host" in line and (type(line["host"]) is not dict or line["host"].get("name", "") != name):
            raise ValueError(f"a line on {name!r:.40} describes another host")
        sample = self._hosts[name].decode(line)
        if "devices" in line:
            self._gpus.update((name, gpu.device.index) for gpu in sample.gpus)
            if len(self._gpus) > MAX_GPUS_IN_ALL:
                raise ValueError(f"it has over {MAX_GPUS_IN_ALL:,} GPUs")
        return sample


def encoder_for(origin: Origin, header: bytes) -> Encoder | FleetEncoder:
    return FleetEncoder(header) if origin.fleet else Encoder(header)


def decoder_for(header: dict[str, Any]) -> Decoder | FleetDecoder:
    return FleetDecoder(header) if header.get("fleet") is True else Decoder(header)
