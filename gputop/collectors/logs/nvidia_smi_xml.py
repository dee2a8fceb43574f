"""Logs of `nvidia-smi -q -x`, once or with -l."""

import re
from collections.abc import Iterable, Iterator, Mapping
from xml.etree.ElementTree import Element, ParseError, fromstring

from gputop import recovery
from gputop.collectors.logs.cells import (
    CELSIUS,
    LOST,
    RECOVERY_ACTION,
    REQUIRES_RESET,
    Column,
    Row,
    integer_column,
    row_of,
    text_column,
)
from gputop.collectors.logs.columns import COLUMNS, SLOWDOWN
from gputop.collectors.logs.documents import Document, DocumentCollector, DocumentFormat
from gputop.collectors.logs.lines import MAX_DEPTH, MAX_PARTS, Batch, Diagnostics, too_large
from gputop.collectors.logs.records import GPU_INSTANCE, MAX_GPUS, PID, PROCESS_MEMORY, BuildersByHost, RawSample
from gputop.errors import GputopError

_POWER = ("gpu_power_readings", "power_readings")  # since driver 535, and before
_LINK = "pci/pci_gpu_link_info"
# Where several paths give one field, the first that has a value wins.
_GPU = {
    "product_name": COLUMNS["name"],
    "uuid": COLUMNS["uuid"],
    "minor_number": integer_column("minor"),
    "pci/pci_bus_id": COLUMNS["pci.bus_id"],
    "pci/pci_device_id": COLUMNS["pci.device_id"],
    "gpu_virtualization_mode/virtualization_mode": text_column("virtual", lambda mode: mode == "VGPU"),
    "c2c_mode": text_column("c2c", lambda mode: mode == "Enabled"),
    "gpu_recovery_action": RECOVERY_ACTION,
    "gpu_reset_status/reset_required": text_column("recovery_action", {"Yes": recovery.RESET}.get),  # in older drivers
    "gpu_reset_status/drain_and_reset_recommended": text_column(
        "recovery_action", {"Yes": recovery.DRAIN_AND_RESET}.get
    ),
    "mig_mode/current_mig": COLUMNS["mig.mode.current"],
    "utilization/gpu_util": COLUMNS["utilization.gpu"],
    "utilization/memory_util": COLUMNS["utilization.memory"],
    "utilization/encoder_util": COLUMNS["utilization.encoder"],
    "utilization/decoder_util": COLUMNS["utilization.decoder"],
    **{f"fb_memory_usage/{part}": COLUMNS[f"memory.{part}"] for part in ("used", "free", "total")},
    **{
        f"{parent}/{tag}": COLUMNS[name]
        for parent in _POWER
        for tag, name in (
            ("power_draw", "power.draw"),
            ("instant_power_draw", "power.draw"),
            ("average_power_draw", "power.draw"),
            ("enforced_power_limit", "power.limit"),
            ("current_power_limit", "power.limit"),
            ("power_limit", "power.limit"),
            ("default_power_limit", "power.default_limit"),
        )
    },
    "temperature/gpu_temp": COLUMNS["temperature.gpu"],
    "temperature/memory_temp": COLUMNS["temperature.memory"],
    "temperature/gpu_temp_slow_threshold": integer_column("slowdown_temperature_c", CELSIUS),
    "fan_speed": COLUMNS["fan.speed"],
    "performance_state": COLUMNS["pstate"],
    "clocks/sm_clock": COLUMNS["clocks.sm"],
    "clocks/mem_clock": COLUMNS["clocks.mem"],
    "max_clocks/sm_clock": COLUMNS["clocks.max.sm"],
    "max_clocks/mem_clock": COLUMNS["clocks.max.mem"],
    **{
        re.sub(r"(\w+)s\.", r"\1s/\1_", name): column  # clocks_event_reasons/clocks_event_reason_hw_slowdown
        for name, column in COLUMNS.items()
        if column.field.startswith(SLOWDOWN)
    },
    f"{_LINK}/pcie_gen/current_link_gen": COLUMNS["pcie.link.gen.current"],
    f"{_LINK}/pcie_gen/max_link_gen": COLUMNS["pcie.link.gen.max"],
    f"{_LINK}/link_widths/current_link_width": COLUMNS["pcie.link.width.current"],
    f"{_LINK}/link_widths/max_link_width": COLUMNS["pcie.link.width.max"],
    "pci/replay_counter": COLUMNS["pcie.replays"],
    "pci/rx_util": COLUMNS["pcie.rx"],
    "pci/tx_util": COLUMNS["pcie.tx"],
    "remapped_rows/remapped_row_pending": COLUMNS["remapped_rows.pending"],
    "remapped_rows/remapped_row_failure": COLUMNS["remapped_rows.failure"],
}
_ECC = {  # the counts that add up to each, in new drivers and in old
    "ecc_corrected": ("sram_correctable", "dram_correctable", "single_bit/total"),
    "ecc_uncorrected": (
        *("sram_uncorrectable", "sram_uncorrectable_parity", "sram_uncorrectable_secded"),
        *("dram_uncorrectable", "double_bit/total"),
    ),
}
_ECC_COLUMNS = {
    field: {f"ecc_errors/volatile/{path}": integer_column(path) for path in paths} for field, paths in _ECC.items()
}
_INSTANCE = {
    "gpu_instance_id": GPU_INSTANCE,
    "compute_instance_id": integer_column("compute_instance"),
    "device_attributes/shared/multiprocessor_count": integer_column("sms"),
    "fb_memory_usage/used": COLUMNS["memory.used"],
    "fb_memory_usage/total": COLUMNS["memory.total"],
}
_PROCESS = {"pid": PID, "type": text_column("type"), "used_memory": PROCESS_MEMORY, "gpu_instance_id": GPU_INSTANCE}
_HOST = {"driver_version": COLUMNS["driver_version"], "cuda_version": text_column("cuda")}
_ROOT = re.compile(r"(<nvidia_smi_log\b|</nvidia_smi_log>)")
_BARE_AMPERSAND = re.compile(r"&(?!(?:amp|lt|gt|quot|apos|#\d+|#x\w+);)")  # nvidia-smi does not escape a path


def _row(element: Element, columns: Mapping[str, Column]) -> Row:
    """Read the values at the paths that `columns` lists, below an element, into a row."""
    return row_of((column, _text(element, path)) for path, column in columns.items())


def _text(element: Element, path: str) -> str | None:
    """Return the text at a path below an element. This is `findtext`, but much quicker for a path."""
    for tag in path.split("/"):
        if (child := element.find(tag)) is None:
            return None
        element = child
    return element.text


def _gpu(element: Element, may_be_lost: bool) -> Row:
    """Read one <gpu> element into a row. `may_be_lost` says that the document mentions a lost GPU somewhere."""
    row = _row(element, _GPU)
    for field, columns in _ECC_COLUMNS.items():
        counts = _row(element, columns).values()
        row[field] = sum(filter(None, counts)) if any(count is not None for count in counts) else None
    row["mig"] = [_row(device, _INSTANCE) for device in element.findall("mig_devices/mig_device")[:MAX_GPUS]]
    if may_be_lost:  # the driver's error may stand in place of any value
        text = " ".join(text for child in element if child.tag != "processes" for text in child.itertext())
        row["status"] = "lost" if LOST.search(text) else None
        if REQUIRES_RESET in text:
            row["recovery_action"] = row.get("recovery_action") or recovery.RESET
    return row


class NvidiaSmiXml(DocumentFormat):
    """The format of `nvidia-smi -q -x`. Only the root element is parsed, so no entity is ever defined or fetched."""

    name = "nvidia-smi-xml"
    signature = re.compile(r"<(?:!DOCTYPE )?nvidia_smi_log")

    def split_line(self, line: str, collector: DocumentCollector) -> Iterator[Document]:
        """Yield a document at each closing tag of the root element in the line."""
        if "<!ENTITY" in line:
            problem = f"line {collector.number:,} defines an XML entity, which nvidia-smi never does"
            raise GputopError("bad-file", f"{self.source.name} is not a log that gputop can read: {problem}.")
        for piece in _ROOT.split(line) if "nvidia_smi_log" in line else [line]:
            if piece == "<nvidia_smi_log":
                collector.begin()
            collector.add(piece)
            if piece == "</nvidia_smi_log>" and collector.first_line is not None:
                yield collector.end()

    def is_decoration(self, text: str) -> bool:
        """Return whether the text is an XML declaration or a DOCTYPE."""
        return text.lstrip().startswith(("<?xml", "<!"))

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        return self.parse_each(batches, diagnostics, self.raw_sample)

    def raw_sample(self, document: Document, builders: BuildersByHost) -> RawSample:
        """Parse one XML document into a sample with the log's own timestamp. Raise ValueError if it lists no GPU."""
        root = self._parse(document)
        gpus = root.findall("gpu")[: MAX_GPUS + 1]  # one over the limit makes the builder refuse the log
        if not gpus:
            raise ValueError("no GPU")
        processes = [
            _row(process, _PROCESS) | {"gpu": index, "argv": ((process.findtext("process_name") or "").strip(),)}
            for index, gpu in enumerate(gpus)
            for process in gpu.findall("processes/process_info")
        ]
        timestamp_s = self.times.read(root.findtext("timestamp") or "") or document.date_s
        builder = builders.of(None)
        host = builder.host(**_row(root, _HOST))
        may_be_lost = bool(LOST.search(document.text))
        rows = {index: _gpu(element, may_be_lost) for index, element in enumerate(gpus)}
        return builder.raw_sample(timestamp_s, host, rows, processes)

    def _parse(self, document: Document) -> Element:
        """Return the document's root element.

        Raise a GputopError if the document is too large or too deeply nested, and ValueError if it is damaged.
        """
        if document.text.count("<") > 2 * MAX_PARTS:
            raise too_large(self.source.name, document.number, f"a document of over {MAX_PARTS:,} elements")
        try:
            root = fromstring(_BARE_AMPERSAND.sub("&amp;", document.text))
        except ParseError as error:
            raise ValueError(error) from None
        level = [root]
        for _ in range(MAX_DEPTH):
            level = [child for element in level for child in element]
        if level:
            raise self.too_deep(document.number)
        return root
