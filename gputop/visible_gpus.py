"""Which GPUs a value of CUDA_VISIBLE_DEVICES means."""

from collections.abc import Sequence

from gputop.samples import Gpu


def counts_as_nvml(gpus: Sequence[Gpu], order: str | None) -> bool:
    """CUDA skips what it may not open. It counts the fastest first unless told otherwise, unlike NVML."""
    has_gaps = any(gpu.device.index >= len(gpus) for gpu in gpus)
    return not has_gaps and (order == "PCI_BUS_ID" or len({gpu.device.name for gpu in gpus} - {None}) <= 1)


def visible_gpus(gpus: Sequence[Gpu], value: str | None, order: str | None) -> list[int] | None:
    """NVML indices, in CUDA's order. None when the value counts GPUs in an order that only CUDA knows."""
    if value is None:
        return [gpu.device.index for gpu in gpus]
    found = []
    for entry in map(str.strip, value.split(",")):
        if entry.isdecimal():
            if not counts_as_nvml(gpus, order):
                return None
            matches = [gpu for gpu in gpus if str(gpu.device.index) == entry]
        else:
            matches = [gpu for gpu in gpus if _has_id(gpu, entry)]
        if len(matches) != 1:  # CUDA stops at the first entry that names no GPU
            break
        found.append(matches[0].device.index)
    return found


def _has_id(gpu: Gpu, entry: str) -> bool:
    prefix = entry.removeprefix("MIG-").partition("/")[0] if entry.startswith("MIG-GPU-") else entry
    uuids = (gpu.device.uuid, *(instance.uuid for instance in gpu.mig))
    return prefix.startswith(("GPU-", "MIG-")) and any(uuid and uuid.startswith(prefix) for uuid in uuids)
