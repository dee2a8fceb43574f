"""Logs of `nvidia-smi dmon`, with any of -s, -o, --format and --gpm-metrics."""

import re

from gputop.collectors.logs.columns import column_of
from gputop.collectors.logs.rows import Layout, layout_of, words_splitter
from gputop.collectors.logs.tabular import TabularFormat

_MEANINGS = {
    "date": "date",
    "time": "timestamp",
    "gpu": "index",
    "pwr": "power.draw",
    "gtemp": "temperature.gpu",
    "temp": "temperature.gpu",
    "mtemp": "temperature.memory",
    "sm": "utilization.gpu",
    "mem": "utilization.memory",
    "enc": "utilization.encoder",
    "dec": "utilization.decoder",
    "mclk": "clocks.mem",
    "pclk": "clocks.sm",
    "pviol": "clocks_event_reasons.sw_power_cap",
    "tviol": "clocks_event_reasons.sw_thermal_slowdown",
    "fb": "memory.used",
    "sbecc": "ecc.errors.corrected.volatile.total",
    "dbecc": "ecc.errors.uncorrected.volatile.total",
    "pci": "pcie.replays",
    "rxpci": "pcie.rx",
    "txpci": "pcie.tx",
    "smutil": "sm_active [%]",
    "smocc": "sm_occupancy [%]",
    "mmaact": "tensor_active [%]",
    "dram": "dram_active [%]",
    "fp64": "fp64_active [%]",
    "fp32": "fp32_active [%]",
    "fp16": "fp16_active [%]",
    "pcirx": "pcie.rx",
    "pcitx": "pcie.tx",
    "nvlrx": "nvlink.rx",
    "nvltx": "nvlink.tx",
}
_COLUMNS = {name: column_of(meaning) for name, meaning in _MEANINGS.items()}
_UNITS_LINE = re.compile(r'#["\s,;]*(?:Idx|YYYYMMDD|HH:MM:SS)\b', re.IGNORECASE)


class NvidiaSmiDmon(TabularFormat):
    """The format of `nvidia-smi dmon`, whose header is a comment such as `# gpu pwr gtemp sm`."""

    name = "nvidia-smi-dmon"
    signature = re.compile(
        r'#(?:["\s,;]{0,20}(?:Date|Time))*["\s,;]{0,20}gpu["\s,;]{1,20}(?!pid)(?=[a-z])', re.IGNORECASE
    )

    def header(self, line: str) -> Layout | None:
        """Return the layout that the line describes, or None if it is not a header."""
        match = self.signature.search(line)
        if not match:
            return None
        text = line[match.start() + 1 :].lower()
        names = re.findall(r"\w+", text)
        return layout_of(words_splitter(text), names, enumerate(map(_COLUMNS.get, names)))

    def is_decoration(self, line: str) -> bool:
        """Return whether this is the line of units under the header."""
        return bool(_UNITS_LINE.search(line))
