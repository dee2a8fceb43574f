"""Read the lines of `tegrastats`, the monitor of NVIDIA's Jetson boards."""

import re
from collections.abc import Iterable, Iterator

from gputop.collectors.logs.cells import row_of
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.lines import Batch, Diagnostics, is_blank
from gputop.collectors.logs.records import BuildersByHost, LogFormat, RawSample

_RAM = re.compile(r"\bRAM \d+/\d+MB")  # the first field, after any time
_DATE = re.compile(r"^(\d\d)-(\d\d)-(\d{4})")  # tegrastats puts the month first in every locale
_FIELDS = {
    re.compile(r"\bGR3D(?:_FREQ)? ([\d.]+)%"): COLUMNS["utilization.gpu"],
    re.compile(r"\bGR3D(?:_FREQ)? [\d.%]*@\[?(\d+)[\],\s]"): COLUMNS["clocks.sm"],
    re.compile(r"\b(?:gpu|GPU)@([\d.]+)C"): COLUMNS["temperature.gpu"],
    # Rails such as VDD_GPU_SOC and VDD_CPU_GPU_CV also feed other parts of the chip.
    re.compile(r" (?:VDD_|VDD_SYS_|POM_5V_)?GPU (\d+)(?:mW)?/"): COLUMNS["power.draw"].with_default_unit("mw"),
}
_NOTE = "tegrastats gives memory only for the whole board, and power for the GPU only if that has a rail of its own."


class Tegrastats(LogFormat):
    """The format of `tegrastats`, with one line for each reading of the board's only GPU."""

    name = "tegrastats"
    signature = re.compile(r"RAM \d+/\d+MB \(lfb ")

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield a sample for each line that has a figure of the GPU."""
        diagnostics.note(_NOTE)
        builder = BuildersByHost(self, diagnostics).of(None)
        date_s = None  # from a line that `date` printed
        for batch in batches:
            for number, line in enumerate(batch.lines, batch.first):
                ram = _RAM.search(line)
                row = row_of((column, found[1]) for field, column in _FIELDS.items() if (found := field.search(line)))
                if ram and row:
                    time_s = self.times.read_line(_DATE.sub(r"\3-\1-\2", line[: ram.start()].strip(' "')))
                    row |= {"name": "NVIDIA Tegra", "unified_memory": True}
                    yield builder.raw_sample(time_s or date_s, builder.host(), {0: row})
                    date_s = None
                elif not is_blank(line) and (date_s := self.times.read_line(line)) is None:
                    diagnostics.skip("with no figure of the GPU", number)
