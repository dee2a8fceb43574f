"""Everything else that is known of one GPU and its host. What is unknown is left out."""

from gputop import units
from gputop.advisor.session.hardware import shares_host_memory, uses_pcie
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.lines import Line, labelled, rule
from gputop.samples import Gpu, Reading, throttle_names


def energy_so_far(track: GpuTrack) -> str:
    return "~" * track.energy_estimated + units.watt_hours(track.energy_j)


def _cost_so_far(track: GpuTrack, session: Session) -> str | None:
    if track.price is None or session.billing != "rented":
        return None
    is_estimate = track.price.is_list_price or session.origin.clock_assumed
    return "~" * is_estimate + units.dollars(track.price.usd_per_hour * track.watched_s / 3600)


def _known(*parts: tuple[object, str]) -> str:
    """The texts whose value is known."""
    return ", ".join(text for value, text in parts if value is not None) or units.UNKNOWN


def _pcie(gpu: Gpu) -> str:
    health, now = gpu.health, gpu.reading or Reading()
    return _known(
        (health.pcie_gen, f"gen {health.pcie_gen} of {units.number(gpu.device.max_pcie_gen)}"),
        (health.pcie_width, f"x{health.pcie_width}"),
        (now.pcie_rx_mibs, f"in {units.rate(now.pcie_rx_mibs)}, out {units.rate(now.pcie_tx_mibs)}"),
        (health.pcie_replays or None, f"{health.pcie_replays} replays"),
    )


def _facts(session: Session, track: GpuTrack) -> dict[str, str]:
    device, health, now = track.gpu.device, track.gpu.health, track.gpu.reading or Reading()
    cost = _cost_so_far(track, session)
    host, load, number, rate = session.host, session.load, units.number, units.rate
    xids = [
        f"{e.code} at {units.clock(time_s, host.utc_offset_s)}" for time_s, e in session.events if e.gpu == track.index
    ]
    price = track.price
    return {
        "Clocks": _known(
            (now.sm_clock_mhz, f"SM {number(now.sm_clock_mhz)} of {number(device.max_sm_clock_mhz)} MHz"),
            (health.memory_clock_mhz, f"memory {number(health.memory_clock_mhz)}"),
            (health.pstate, f"P{health.pstate}"),
        ),
        "Held back": _known(
            (now.throttle_mask, ", ".join(throttle_names(now.throttle_mask or 0)).replace("_", " ") or "no")
        ),
        "Heat": _known(
            (now.temperature_c, number(now.temperature_c, " °C")),
            (device.slowdown_temperature_c, f"slows at {device.slowdown_temperature_c}"),
            (health.memory_temperature_c, f"memory {number(health.memory_temperature_c)}"),
            (health.fan_pct, f"fan {units.percent(health.fan_pct)}"),
        ),
        "Memory": "shared with the host" if shares_host_memory(device) else units.UNKNOWN,
        "PCIe": _pcie(track.gpu) if uses_pcie(device) else "not used: the GPU is joined to the CPU directly",
        "NVLink": _known(
            (health.nvlinks, f"{health.nvlinks} up"),
            (now.nvlink_rx_mibs, f"in {rate(now.nvlink_rx_mibs)}, out {rate(now.nvlink_tx_mibs)}"),
        ),
        "Errors": _known(
            (health.recovery_action, f"the driver's recovery action is {health.recovery_action}"),
            (
                health.ecc_corrected,
                f"ECC {health.ecc_corrected} corrected, {number(health.ecc_uncorrected)} uncorrected",
            ),
            (health.remap_pending or None, "a row remap awaits a reset"),
            (health.remap_failed or None, "a row remap has failed"),
            (xids or None, f"Xid {', '.join(xids[-3:])}"),
        ),
        "Video": _known(
            (
                health.encoder_pct,
                f"encoder {units.percent(health.encoder_pct)}, decoder {units.percent(health.decoder_pct)}",
            )
        ),
        **{
            f"MIG {mig.gpu_instance}": f"{mig.profile}, {number(mig.sms)} SMs, "
            f"{units.gib(mig.memory_used_bytes)} of {units.size(mig.memory_total_bytes)}"
            for mig in track.gpu.mig
        },
        "Session": _known(
            (
                track.util_pct.value,
                f"{units.percent(track.util_pct.value)} utilization over {units.duration(track.watched_s)}",
            ),
            (track.energy_j, energy_so_far(track)),
            (cost, cost or ""),
        ),
        "Price": _known(
            (price, f"{price}" + (f", the on-demand median of {price.date}" if price and price.is_list_price else ""))
        ),
        "Identity": _known(
            (device.name, f"{device.name}"), (device.bus_id, f"{device.bus_id}"), (device.uuid, f"{device.uuid}")
        ),
        "Driver": _known((host.driver, f"{host.driver}"), (host.cuda, f"CUDA {host.cuda}")),
        "Host": _known(
            (
                load.cpu_pct,
                f"CPU {units.percent(load.cpu_pct)} of {host.cpus}, iowait {units.percent(load.iowait_pct)}",
            ),
            (
                load.memory_used_bytes,
                f"RAM {units.gib(load.memory_used_bytes)} of {units.size(host.memory_total_bytes)}",
            ),
        ),
        "Disk": _known((load.disk_read_mibs, f"read {rate(load.disk_read_mibs)}, write {rate(load.disk_write_mibs)}")),
        "Network": _known((load.net_rx_mibs, f"in {rate(load.net_rx_mibs)}, out {rate(load.net_tx_mibs)}")),
    }


def details(session: Session, track: GpuTrack, width: int) -> list[Line]:
    lines = [rule("Details", width)]
    for label, text in _facts(session, track).items():
        if text != units.UNKNOWN:
            lines += labelled([(f" {label:<11}", "dim")], text, width)
    return lines if len(lines) > 1 else []
