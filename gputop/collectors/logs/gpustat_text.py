"""Read the text that `gpustat` prints, once or with -i."""

import re
from collections.abc import Iterable, Iterator

from gputop.collectors.logs.cells import Row, row_of
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.lines import Batch, Diagnostics, is_blank
from gputop.collectors.logs.records import BuildersByHost, LogFormat, RawSample

MAX_CHARS_READ = 400  # of a line. Only the list of processes can make it longer
# Each is matched against a line in which every run of spaces is one space. gpustat writes ?? for an unknown value.
_GPU = re.compile(
    r"\[ ?(\d{1,3})\] ([^|]+?) ?\| ?([\d?]+)[^\d,]{0,3}C, ?"  # the index, the name and the temperature
    r"(?:([\d?]+) %, ?)?([\d?]+) %"  # the fan with -F, and the utilization
    r"(?: \((?:E: ?([\d?]+) %)? ?(?:D: ?([\d?]+) %)?\))?"  # the encoder and the decoder with -e
    r"(?:, ?([\d?]+)(?: / ?([\d?]+))? ?W)?"  # the power and its limit with -P
    r" ?\| ?([\d?]+) / ?([\d?]+) MB"
)
_GPU_COLUMNS = [
    COLUMNS[name]
    for name in (
        *("index", "name", "temperature.gpu", "fan.speed", "utilization.gpu", "utilization.encoder"),
        *("utilization.decoder", "power.draw", "power.limit", "memory.used", "memory.total"),
    )
]
_HEADER = re.compile(r"([\w.-]+) (.*\d:\d\d:\d\d.*?)(?: (\d{3}\.\d+(?:\.\d+)?))?")  # the host, the time and the driver
_PROCESS_LINE = ("├─", "└─")  # with -f
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")  # these begin a line of `date`, and are no host's name


class GpustatText(LogFormat):
    """The format of plain `gpustat`. Its processes are not read, because it seldom gives their pids."""

    name = "gpustat-text"
    signature = re.compile(r"\[ ?\d{1,3}\] [^|\n]{1,80}\|[^|\n]{1,80}%[^|\n]{0,80}\|")

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield a sample for each listing of the GPUs. A listing ends at a header or a date, or when a GPU repeats."""
        builders = BuildersByHost(self, diagnostics)
        host_name = driver = time_s = None
        rows: dict[int, Row] = {}

        def sample() -> RawSample:
            builder = builders.of(host_name)
            return builder.raw_sample(time_s, builder.host(driver), rows)

        for batch in batches:
            for number, line in enumerate(batch.lines, batch.first):
                text = " ".join(line[:MAX_CHARS_READ].strip(' \t",;').split())
                if gpu := _GPU.search(text):
                    if int(gpu[1]) in rows:
                        yield sample()
                        rows, time_s = {}, None
                    rows[int(gpu[1])] = row_of(zip(_GPU_COLUMNS, gpu.groups()))
                    time_s = time_s or self.times.read_line(text[: gpu.start()])  # as `ts` puts it before each line
                elif header := self._header(text):
                    if rows:
                        yield sample()
                    rows, (host_name, time_s, driver) = {}, header
                elif not is_blank(text) and not text.startswith(_PROCESS_LINE):
                    diagnostics.skip("cut short" if batch.is_unterminated else "that are not gpustat's", number)
        if rows:
            yield sample()

    def _header(self, text: str) -> tuple[str | None, float, str | None] | None:
        """Return the host, the time and the driver in gpustat's header, or only the time in a line of `date`."""
        if (time_s := self.times.read_line(text)) is not None and text.startswith((*"0123456789", *_WEEKDAYS)):
            return None, time_s, None
        header = _HEADER.fullmatch(text)
        time_s = self.times.read(header[2]) if header else None
        return (header[1], time_s, header[3]) if header and time_s is not None else None
