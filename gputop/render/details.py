"""The pane with everything else that is known of one GPU and its host. What is unknown is left out."""

from gputop import units
from gputop.advisor.session.hardware import shares_host_memory, uses_pcie
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.lines import Line, section_title, wrap_beside_label
from gputop.samples import Gpu, Host, HostLoad, MigInstance, Reading, throttle_names

LABEL_WIDTH = 11
XIDS_SHOWN = 3  # the latest
THROTTLE_WORDS = {
    "application_clocks": "application clocks are set",
    "power_cap": "at the power limit",
    "hw_slowdown": "hardware slowdown",
    "sync_boost": "clocks synced with other GPUs",
    "sw_thermal": "too hot",
    "hw_thermal": "too hot (hardware protection)",
    "power_brake": "external power brake",
    "display_clocks": "display clocks are set",
    "board_limit": "at a limit of the board",
    "reliability": "at the reliability limit",
}


def _join_known(*values_and_texts: tuple[object, str]) -> str:
    """Join with commas the text of each (value, text) pair whose value is not None."""
    return ", ".join(text for value, text in values_and_texts if value is not None)


def _traffic(received_mibs: float | None, sent_mibs: float | None) -> str:
    return f"in {units.rate(received_mibs)}, out {units.rate(sent_mibs)}"


def _clocks(gpu: Gpu, reading: Reading) -> str:
    """Write the SM clock against its maximum, the memory clock, and the performance state."""
    sm_mhz, memory_mhz = reading.sm_clock_mhz, gpu.health.memory_clock_mhz
    return _join_known(
        (sm_mhz, f"SM {units.number(sm_mhz)} of {units.number(gpu.device.max_sm_clock_mhz)} MHz"),
        (memory_mhz, f"memory {units.number(memory_mhz)}"),
        (gpu.health.pstate, f"P{gpu.health.pstate}"),
    )


def _throttling(reading: Reading) -> str:
    """Write why the clocks are held down, "no" if they are not, or nothing if the driver does not say."""
    if reading.throttle_mask is None:
        return ""
    reasons = [THROTTLE_WORDS.get(name, name.replace("_", " ")) for name in throttle_names(reading.throttle_mask)]
    return ", ".join(reasons) or "no"


def _heat(gpu: Gpu, reading: Reading) -> str:
    """Write the GPU's temperature, the one at which it slows down, the memory's, and the fan's speed."""
    health, slowdown_c = gpu.health, gpu.device.slowdown_temperature_c
    return _join_known(
        (reading.temperature_c, units.number(reading.temperature_c, " °C")),
        (slowdown_c, f"slows at {slowdown_c}"),
        (health.memory_temperature_c, f"memory {units.number(health.memory_temperature_c)}"),
        (health.fan_pct, f"fan {units.percent(health.fan_pct)}"),
    )


def _pcie(gpu: Gpu, reading: Reading) -> str:
    """Write the PCIe link's generation, width and traffic, and how many packets were sent again if any were."""
    if not uses_pcie(gpu.device):
        return "not used: the GPU is joined to the CPU directly"
    health = gpu.health
    return _join_known(
        (health.pcie_gen, f"gen {health.pcie_gen} of {units.number(gpu.device.max_pcie_gen)}"),
        (health.pcie_width, f"x{health.pcie_width}"),
        (reading.pcie_rx_mibs, _traffic(reading.pcie_rx_mibs, reading.pcie_tx_mibs)),
        (health.pcie_replays or None, f"{health.pcie_replays} replays"),
    )


def _nvlink(gpu: Gpu, reading: Reading) -> str:
    """Write how many NVLinks are up, and their traffic."""
    return _join_known(
        (gpu.health.nvlinks, f"{gpu.health.nvlinks} up"),
        (reading.nvlink_rx_mibs, _traffic(reading.nvlink_rx_mibs, reading.nvlink_tx_mibs)),
    )


def _errors(session: Session, track: GpuTrack) -> str:
    """List the GPU's faults: the recovery that it needs, its ECC counts, row remapping, and its latest Xid errors."""
    health = track.gpu.health
    errors = []
    if health.recovery_action is not None:
        errors.append(f"the driver's recovery action is {health.recovery_action}")
    if health.ecc_corrected is not None:
        errors.append(f"ECC {health.ecc_corrected} corrected, {units.number(health.ecc_uncorrected)} uncorrected")
    if health.remap_pending:
        errors.append("a row remap awaits a reset")
    if health.remap_failed:
        errors.append("a row remap has failed")
    xids = [
        f"{event.code} at {units.clock(time_s, session.host.utc_offset_s)}"
        for time_s, event in session.events
        if event.gpu == track.index
    ]
    if xids:
        errors.append(f"Xid {', '.join(xids[-XIDS_SHOWN:])}")
    return ", ".join(errors)


def _video(gpu: Gpu) -> str:
    """Write the load of the video encoder and decoder, or nothing if it is unknown."""
    if gpu.health.encoder_pct is None:
        return ""
    return f"encoder {units.percent(gpu.health.encoder_pct)}, decoder {units.percent(gpu.health.decoder_pct)}"


def _mig_instance(instance: MigInstance) -> str:
    """Write a MIG instance's profile, its number of SMs, and its memory in use."""
    memory = f"{units.gib(instance.memory_used_bytes)} of {units.size(instance.memory_total_bytes)}"
    return f"{instance.profile}, {units.number(instance.sms)} SMs, {memory}"


def _session_totals(session: Session, track: GpuTrack) -> str:
    """Write the GPU's mean utilization, energy and cost since gputop began to watch it. `~` marks an estimate."""
    totals = []
    if track.util_pct.value is not None:
        totals.append(f"{units.percent(track.util_pct.value)} utilization over {units.duration(track.watched_s)}")
    if track.energy_j is not None:
        energy = units.watt_hours(track.energy_j)
        totals.append(f"~{energy}" if track.energy_estimated else energy)
    if track.price and session.billing == "rented":
        cost = units.dollars(track.price.usd_per_hour * track.watched_s / units.HOUR_S)
        totals.append(f"~{cost}" if track.price.is_list_price or session.origin.clock_assumed else cost)
    return ", ".join(totals)


def _price(track: GpuTrack) -> str:
    """Write the GPU's price per hour, with its date if it is a list price."""
    price = track.price
    if price is None:
        return ""
    return f"{price}, the on-demand median of {price.date}" if price.is_list_price else str(price)


def _host_facts(host: Host, load: HostLoad) -> dict[str, str]:
    """Return the texts about the host, by label. One that is unknown is empty."""
    cpu = f"CPU {units.percent(load.cpu_pct)} of {host.cpus}, iowait {units.percent(load.iowait_pct)}"
    ram = f"RAM {units.gib(load.memory_used_bytes)} of {units.size(host.memory_total_bytes)}"
    disk = f"read {units.rate(load.disk_read_mibs)}, write {units.rate(load.disk_write_mibs)}"
    return {
        "Driver": _join_known((host.driver, f"{host.driver}"), (host.cuda, f"CUDA {host.cuda}")),
        "Host": _join_known((load.cpu_pct, cpu), (load.memory_used_bytes, ram)),
        "Disk": "" if load.disk_read_mibs is None else disk,
        "Network": "" if load.net_rx_mibs is None else _traffic(load.net_rx_mibs, load.net_tx_mibs),
    }


def _gpu_facts(session: Session, track: GpuTrack) -> dict[str, str]:
    """Return the texts about the GPU, by label. One that is unknown is empty."""
    gpu, device, reading = track.gpu, track.gpu.device, track.gpu.reading or Reading()
    return {
        "Clocks": _clocks(gpu, reading),
        "Throttled": _throttling(reading),
        "Heat": _heat(gpu, reading),
        "Memory": "shared with the host" if shares_host_memory(device) else "",
        "PCIe": _pcie(gpu, reading),
        "NVLink": _nvlink(gpu, reading),
        "Errors": _errors(session, track),
        "Video": _video(gpu),
        **{f"MIG {instance.gpu_instance}": _mig_instance(instance) for instance in gpu.mig},
        "Session": _session_totals(session, track),
        "Price": _price(track),
        "Identity": ", ".join(filter(None, (device.name, device.bus_id, device.uuid))),
    }


def details(session: Session, track: GpuTrack, width: int) -> list[Line]:
    """Return the titled pane of one GPU's details, or no lines if nothing is known."""
    facts = _gpu_facts(session, track) | _host_facts(session.host, session.load)
    lines = []
    for label, text in facts.items():
        if text:
            lines += wrap_beside_label([(f" {label:<{LABEL_WIDTH}}", "dim")], text, width)
    return [section_title("Details", width), *lines] if lines else []
