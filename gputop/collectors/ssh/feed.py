"""One connection's talk with `feed.sh`. What comes is a stranger's: it is bounded, and decoded as a file would be."""

import re
import shlex
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from gputop.collectors.ssh import smi
from gputop.collectors.ssh.child import Child
from gputop.privacy.redact import mask_text, printable
from gputop.recording.recording import MAX_LINE_BYTES
from gputop.recording.snapshot.codec import SCHEMA, is_intact
from gputop.recording.snapshot.decoder import Decoder, parse
from gputop.samples import Origin, Sample

START_WITHIN_S = 45  # gputop gives a driver 40 s to answer
NOISE_FOR_S = 5  # a program that prints other things for this long is someone else's gputop
REASON_CHARS = 300
NEITHER = "It has neither gputop nor nvidia-smi, so it seems to have no NVIDIA driver."
_OWN = b"#gputop "
_HEADER = b'{"schema":'


class Ended(Exception):
    """With the reason, for the user."""


@cache
def script(command: str, interval_s: float) -> bytes:
    settings = {"command": command, "interval_ms": str(round(interval_s * 1000)), "fields": smi.FIELDS}
    lines = [f"{name}={shlex.quote(value)}\n" for name, value in settings.items()]
    return "".join(lines).encode(errors="surrogateescape") + Path(__file__).with_name("feed.sh").read_bytes()


def words(interval_s: float) -> list[str]:
    """Every shell reads these alike, and every release of gputop has these flags."""
    return ["sh", "-s", "gputop", "--interval", f"{interval_s:g}", "--export", "-"]


def told(text: str) -> str:
    """Another machine's message, fit to be shown and stored."""
    text = printable(mask_text(" ".join(text[: 4 * REASON_CHARS].split())))[:REASON_CHARS]
    return text and text.rstrip(".") + "."


def error_lines(child: Child) -> list[str]:
    """Since the last program was started there: what precedes that is a banner, or another's."""
    text = re.split("#gputop try .*", child.errors.decode(errors="replace"))[-1]
    return [line for line in map(str.strip, text.splitlines()) if line]


class FeedConnection:
    def __init__(self, child: Child, note: Callable[[str], None]) -> None:
        self.child, self._note = child, note
        self.has_logged_in = False
        self.slurm_job: str | None = None  # the one that the connection was put in
        self.origin: Origin | None = None
        self.smi: smi.SmiReader | None = None
        self.has_samples = False
        self._decoder: Decoder | None = None
        self._rest = bytearray()
        self._trying = ""
        self._skip_at_s: float | None = None
        self._failure: str | None = None  # of the first program that could say what is wrong

    def samples(self, data: bytes, now_s: float) -> Iterator[Sample]:
        self._rest += data
        if b"\n" in data:
            *lines, rest = bytes(self._rest).split(b"\n")
            self._rest = bytearray(rest)
            for line in lines:
                if line and (sample := self._take(line.rstrip(b"\r"), now_s)):
                    self.has_samples, self._skip_at_s = True, None
                    yield sample
        if self._rest and not self._decoder:
            self._hear_noise(now_s)
        if len(self._rest) > MAX_LINE_BYTES:
            raise Ended(f"It sent a line of over {MAX_LINE_BYTES >> 20} MiB.")
        if self._skip_at_s and now_s > self._skip_at_s:
            self._skip_at_s = None
            if self.smi:
                raise Ended(self._failure or f"nvidia-smi gave no reading in {START_WITHIN_S} s.")
            self.child.send(b"\n")

    def _take(self, line: bytes, now_s: float) -> Sample | None:
        if line.startswith(_OWN):
            word, _, rest = line.removeprefix(_OWN).decode(errors="replace").partition(" ")
            return self._obey(word, rest, now_s)
        if self.smi:
            return self.smi.add_row(line.decode(errors="replace"), now_s)
        try:
            if self._decoder:
                return self._decode(self._decoder, line)
            if (at := line.find(_HEADER)) >= 0:
                self._begin(line[at:])
            else:
                self._hear_noise(now_s)
        except (ValueError, LookupError, TypeError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise Ended(told(f"What it sent is damaged: {problem}")) from None
        return None

    def _begin(self, line: bytes) -> None:
        header = parse(line)
        if not re.fullmatch(re.escape(SCHEMA) + r"(\.\d+)*", str(header["schema"])):
            raise Ended(told(f"It sends {header['schema']!r:.40}, and this gputop reads {SCHEMA} from a host"))
        self._decoder, self.has_logged_in = Decoder(header), True
        self.origin, self._skip_at_s = self._decoder.origin, None

    def _decode(self, decoder: Decoder, line: bytes) -> Sample | None:
        """What an rc file left running may print between the lines. A line holds only changes, so none may be lost."""
        if not (found := re.search(rb'\{"(?:full|t)":', line)):
            return None
        line = line[found.start() :]
        if b',"crc":' in line[-20:] and not is_intact(line + b"\n"):
            raise ValueError("a line's checksum is wrong")
        return decoder.decode(parse(line))

    def _hear_noise(self, now_s: float) -> None:
        if self._skip_at_s and self._trying == "gputop":
            self._skip_at_s = min(self._skip_at_s, now_s + NOISE_FOR_S)

    def _obey(self, word: str, rest: str, now_s: float) -> Sample | None:
        if word == "hello":
            self.has_logged_in, self.slurm_job = True, rest.strip() or None
        elif word == "try":
            self._trying, self._skip_at_s, self._decoder = rest, now_s + START_WITHIN_S, None
            self.smi = smi.SmiReader() if rest == "nvidia-smi" else None
        elif word == "exit":
            self._go_on(rest)
        elif word == "nothing":
            raise Ended(self._failure or NEITHER)
        elif self.smi and word == "swept":
            return self.smi.sweep(now_s)
        elif self.smi and word == "process":
            self.smi.add_process(rest)
        elif self.smi and word == "census":
            self.smi.end_listing()
        return None

    def _go_on(self, status: str) -> None:
        """To the next program, unless this one worked: a gputop that is killed is started again, not replaced."""
        lines = error_lines(self.child)
        own = [line.removeprefix("gputop: ") for line in lines if line.startswith("gputop: ")]
        if self.has_samples:
            program = "nvidia-smi" if self.smi else "gputop"
            raise Ended(told(f"{program} has ended there, with status {status}. {' '.join(own[-1:])}"))
        if self.smi:
            self._failure = self._failure or told(" ".join(lines[-2:]) or f"nvidia-smi gave no reading (exit {status})")
        elif own and (status == "3" or self._trying == "command"):
            self._failure = self._failure or told(own[-1])
        elif self._trying == "command" and (lines or status != "0"):
            self._failure = told(f"The remote command failed: {lines[-1] if lines else f'exit {status}'}")
            self._note(self._failure)
        self._skip_at_s = None
        self.child.send(b"\n")
