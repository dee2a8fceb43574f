"""Work out which GPUs a value of CUDA_VISIBLE_DEVICES means."""

from collections.abc import Sequence

from gputop.samples import Gpu


def cuda_indices_match_driver(gpus: Sequence[Gpu], device_order: str | None) -> bool:
    """Return whether CUDA numbers these GPUs as the driver does. `device_order` is CUDA_DEVICE_ORDER.

    CUDA skips the GPUs that it may not open, and by default counts the fastest model first.
    """
    if any(gpu.device.index >= len(gpus) for gpu in gpus):  # a GPU that this user may not open is missing
        return False
    models = {gpu.device.name for gpu in gpus if gpu.device.name is not None}
    return device_order == "PCI_BUS_ID" or len(models) <= 1


def visible_gpus(gpus: Sequence[Gpu], visible_devices: str | None, device_order: str | None) -> list[int] | None:
    """Return the driver's indices of the GPUs that a value of CUDA_VISIBLE_DEVICES names, in its order.

    Return None if it has indices, and CUDA may number the GPUs differently from the driver.
    """
    if visible_devices is None:
        return [gpu.device.index for gpu in gpus]
    indices = []
    for entry in map(str.strip, visible_devices.split(",")):
        if entry.isdecimal():
            if not cuda_indices_match_driver(gpus, device_order):
                return None
            matches = [gpu for gpu in gpus if str(gpu.device.index) == entry]
        else:
            matches = [gpu for gpu in gpus if _matches_uuid(gpu, entry)]
        if len(matches) != 1:  # CUDA stops at the first entry that does not name exactly one GPU
            break
        indices.append(matches[0].device.index)
    return indices


def _matches_uuid(gpu: Gpu, entry: str) -> bool:
    """Return whether an entry of CUDA_VISIBLE_DEVICES is the start of the GPU's UUID, or of a MIG instance's on it."""
    if entry.startswith("MIG-GPU-"):  # the older form: MIG-<the GPU's UUID>/<GPU instance>/<compute instance>
        entry = entry.removeprefix("MIG-").partition("/")[0]
    if not entry.startswith(("GPU-", "MIG-")):
        return False
    uuids = [gpu.device.uuid, *(instance.uuid for instance in gpu.mig)]
    return any(uuid.startswith(entry) for uuid in uuids if uuid)
