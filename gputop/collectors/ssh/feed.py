"""Talk to `feed.sh` on another host. Its output is not trusted: it is limited in size, and checked as a file is."""

import re
import shlex
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from gputop.collectors.ssh import smi
from gputop.collectors.ssh.child import Child
from gputop.errors import SourceError
from gputop.privacy.redact import mask_text, printable
from gputop.recording.recording import MAX_LINE_BYTES
from gputop.recording.snapshot.codec import SCHEMA, is_intact
from gputop.recording.snapshot.decoder import Decoder, parse
from gputop.samples import Origin, Sample

START_TIMEOUT_S = 45  # for a program's first output; gputop itself gives a driver 40 s to answer
OTHER_OUTPUT_TIMEOUT_S = 5  # a program that prints other things for this long is an unrelated one named gputop
MAX_REASON_CHARS = 300
NO_PROGRAM = "It has neither gputop nor nvidia-smi, so it seems to have no NVIDIA driver."
_CONTROL_PREFIX = b"#gputop "
_HEADER_START = b'{"schema":'
_SAMPLE_START = re.compile(rb'\{"(?:full|t)":')
_CHECKSUM_BYTES = 20  # a line's checksum, if it has one, is within this many bytes of its end


class FeedEnded(Exception):
    """A connection can give no more samples. The message is the reason, for the user."""


@cache
def remote_script(command: str, interval_s: float) -> bytes:
    """Return feed.sh, preceded by its settings. It is sent to the remote shell's standard input."""
    settings = {"command": command, "interval_ms": str(round(interval_s * 1000)), "fields": smi.FIELDS}
    lines = [f"{name}={shlex.quote(value)}\n" for name, value in settings.items()]
    return "".join(lines).encode(errors="surrogateescape") + Path(__file__).with_name("feed.sh").read_bytes()


def remote_argv(interval_s: float) -> list[str]:
    """Return the remote command, which runs the script that is sent to its standard input.

    It has no shell syntax, so it works under any login shell. The words after `sh -s` are the script's arguments: flags
    that every version of gputop has.
    """
    return ["sh", "-s", "gputop", "--interval", f"{interval_s:g}", "--export", "-"]


def safe_sentence(text: str) -> str:
    """Return another machine's message as one short, printable sentence with secrets masked, or "" if it is blank."""
    one_line = " ".join(text[: 4 * MAX_REASON_CHARS].split())  # masked before the final cut, which could split a secret
    safe = printable(mask_text(one_line))[:MAX_REASON_CHARS]
    return safe.rstrip(".") + "." if safe else ""


def error_lines(child: Child) -> list[str]:
    """Return the lines of standard error since feed.sh last started a program. Earlier ones are not that program's."""
    text = re.split("#gputop try .*", child.errors.decode(errors="replace"))[-1]
    return [line for line in map(str.strip, text.splitlines()) if line]


class FeedConnection:
    """Turns the output of one run of feed.sh, gputop's script on a remote host, into samples.

    The script tries the user's command, gputop and nvidia-smi in turn. A newline sent to it ends the running program,
    or starts the next.
    """

    def __init__(self, child: Child, add_note: Callable[[str], None]) -> None:
        self.child = child
        self.has_logged_in = False
        self.has_samples = False
        self.slurm_job: str | None = None  # the job that the login was put in
        self.origin: Origin | None = None  # from the header that a remote gputop sends
        self.smi_reader: smi.SmiReader | None = None  # while the program is nvidia-smi
        self._add_note = add_note
        self._decoder: Decoder | None = None  # once a gputop has sent its header
        self._partial_line = bytearray()
        self._program = ""  # which kind feed.sh is trying: "command", "gputop" or "nvidia-smi"
        self._give_up_at_s: float | None = None  # when to stop waiting for that program's first output
        self._failure: str | None = None  # from the first program that could say what is wrong

    @property
    def is_simulated(self) -> bool:
        return self.origin is not None and self.origin.simulated

    def samples(self, data: bytes, now_s: float) -> Iterator[Sample]:
        """Yield the samples that new output completes. Raise FeedEnded if no more can come."""
        self._partial_line += data
        if b"\n" in data:
            *lines, rest = bytes(self._partial_line).split(b"\n")
            self._partial_line = bytearray(rest)
            for line in lines:
                if line and (sample := self._handle_line(line.rstrip(b"\r"), now_s)):
                    self.has_samples, self._give_up_at_s = True, None
                    yield sample
        if self._partial_line and not self._decoder:
            self._on_other_output(now_s)
        if len(self._partial_line) > MAX_LINE_BYTES:
            raise FeedEnded(f"It sent a line of over {MAX_LINE_BYTES // 2**20} MiB.")
        if self._give_up_at_s and now_s > self._give_up_at_s:
            self._give_up_on_program()

    def _give_up_on_program(self) -> None:
        """Tell the remote script to end a program that has given no sample in time, by sending it a newline.

        If the program is nvidia-smi, which is the last that the script tries, raise FeedEnded instead.
        """
        self._give_up_at_s = None
        if self.smi_reader:
            raise FeedEnded(self._failure or f"nvidia-smi gave no reading in {START_TIMEOUT_S} s.")
        self.child.send(b"\n")

    def _handle_line(self, line: bytes, now_s: float) -> Sample | None:
        """Handle one line from feed.sh, nvidia-smi or gputop, and return the sample that it completes, if any."""
        if line.startswith(_CONTROL_PREFIX):
            keyword, _, argument = line.removeprefix(_CONTROL_PREFIX).decode(errors="replace").partition(" ")
            return self._handle_control_line(keyword, argument, now_s)
        if self.smi_reader:
            return self.smi_reader.add_row(line.decode(errors="replace"), now_s)
        try:
            if self._decoder:
                return _decode_sample(self._decoder, line)
            if _HEADER_START in line:
                self._read_header(line[line.index(_HEADER_START) :])
            else:
                self._on_other_output(now_s)
        except (ValueError, LookupError, TypeError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise FeedEnded(safe_sentence(f"What it sent is damaged: {problem}")) from None
        return None

    def _read_header(self, line: bytes) -> None:
        """Start to decode a gputop's snapshot stream, or raise FeedEnded if it is in another format."""
        header = parse(line)
        if not re.fullmatch(re.escape(SCHEMA) + r"(\.\d+)*", str(header["schema"])):
            problem = f"It sends {header['schema']!r:.40}, and this gputop reads {SCHEMA} from a host"
            raise FeedEnded(safe_sentence(problem))
        self._decoder = Decoder(header)
        self.origin, self.has_logged_in, self._give_up_at_s = self._decoder.origin, True, None

    def _on_other_output(self, now_s: float) -> None:
        """Give up sooner on a program named gputop that prints something other than a snapshot."""
        if self._give_up_at_s and self._program == "gputop":
            self._give_up_at_s = min(self._give_up_at_s, now_s + OTHER_OUTPUT_TIMEOUT_S)

    def _handle_control_line(self, keyword: str, argument: str, now_s: float) -> Sample | None:
        """Act on a line "#gputop KEYWORD ARGUMENT" from feed.sh, and return the sample that it completes, if any."""
        if keyword == "hello":
            self.has_logged_in = True
            self.slurm_job = argument.strip() or None
        elif keyword == "try":
            self._program, self._decoder = argument, None
            self._give_up_at_s = now_s + START_TIMEOUT_S
            self.smi_reader = smi.SmiReader() if argument == "nvidia-smi" else None
        elif keyword == "exit":
            self._on_program_exit(argument)
        elif keyword == "nothing":  # no program is left to try
            raise FeedEnded(self._failure or NO_PROGRAM)
        elif self.smi_reader and keyword == "rows-done":
            return self.smi_reader.finish_sample(now_s)
        elif self.smi_reader and keyword == "process":
            self.smi_reader.add_process(argument)
        elif self.smi_reader and keyword == "processes-done":
            self.smi_reader.finish_process_list()
        return None

    def _on_program_exit(self, status: str) -> None:
        """Handle the exit of the remote program: send a newline, which tells the remote script to try its next one.

        If this one had been working, raise FeedEnded instead, so that a new connection starts it again.
        """
        lines = error_lines(self.child)
        gputop_errors = [line.removeprefix("gputop: ") for line in lines if line.startswith("gputop: ")]
        gputop_error = gputop_errors[-1] if gputop_errors else ""
        if self.has_samples:
            program = "nvidia-smi" if self.smi_reader else "gputop"
            raise FeedEnded(safe_sentence(f"{program} has ended there, with status {status}. {gputop_error}"))
        self._record_failure(status, lines, gputop_error)
        self._give_up_at_s = None
        self.child.send(b"\n")

    def _record_failure(self, status: str, lines: list[str], gputop_error: str) -> None:
        """Keep the reason why a remote program gave no sample, to show if no later program works.

        `status` is its exit status, `lines` its standard error, and `gputop_error` gputop's own message among them. A
        gputop that the script found by itself counts only if it failed to read the GPUs.
        """
        is_users_command = self._program == "command"
        if self.smi_reader:
            reason = " ".join(lines[-2:]) or f"nvidia-smi gave no reading (exit {status})"
            self._failure = self._failure or safe_sentence(reason)
        elif gputop_error and (is_users_command or status == str(SourceError.exit_status)):
            self._failure = self._failure or safe_sentence(gputop_error)
        elif is_users_command and (lines or status != "0"):
            cause = lines[-1] if lines else f"exit {status}"
            self._failure = safe_sentence(f"The remote command failed: {cause}")
            self._add_note(self._failure)


def _decode_sample(decoder: Decoder, line: bytes) -> Sample | None:
    """Decode the sample in a line, or return None if it has none. Raise ValueError if it is damaged.

    A program left running by a login script may print before a sample on the same line, so that text is skipped. A
    damaged sample cannot be skipped, since each holds only the changes from the one before.
    """
    match = _SAMPLE_START.search(line)
    if not match:
        return None
    line = line[match.start() :]
    if b',"crc":' in line[-_CHECKSUM_BYTES:] and not is_intact(line + b"\n"):
        raise ValueError("a line's checksum is wrong")
    return decoder.decode(parse(line))
