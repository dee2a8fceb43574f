"""Read one NVIDIA GPU: its identity once, its load at every poll, and its health and processes when they are due."""

import math
import time
from collections import defaultdict
from functools import partial
from typing import Any

import pynvml as nv

from gputop import recovery
from gputop.collectors.gpus.backend import GpuReader, PollRequest, PollResult
from gputop.collectors.gpus.nvidia import fields
from gputop.collectors.gpus.nvidia.calls import NvmlCaller
from gputop.collectors.gpus.nvidia.fields import read_fields
from gputop.collectors.gpus.nvidia.processes import NvmlDevice, ProcessLister
from gputop.collectors.gpus.nvidia.rates import RateReader
from gputop.privacy.redact import printable
from gputop.samples import Device, Event, Gpu, Health, MigInstance, Reading

XID_TOPIC = "Xid events"
MAX_EVENTS_PER_POLL = 16  # so that a flood of errors cannot keep a poll from ending
NEVER = -math.inf


class NvidiaReader(GpuReader):
    """Reads the GPU that NVML numbers `position`."""

    def __init__(self, position: int, last_known: Gpu) -> None:
        super().__init__(last_known)
        self._position = position
        self._caller = NvmlCaller()
        self.problems = self._caller.problems
        self._mig_callers: dict[int, NvmlCaller] = defaultdict(NvmlCaller)  # by NVML's index of the MIG instance
        self._rates = RateReader(self._caller)
        self._processes = ProcessLister(self.index)
        self._handle: Any = None
        self._event_set: Any = None
        self._is_identified = False
        self._health_read_at = NEVER
        self._pcie_traffic: dict[str, Any] = {}  # as last read by the slow calls, for a GPU without GPM counters

    @property
    def last_call_at(self) -> float:
        """When the latest NVML call began, on the monotonic clock."""
        return self._caller.last_call_at

    @property
    def reports_xids(self) -> bool:
        """Whether this reader has subscribed to the GPU's Xid errors, and the last check for them worked."""
        return self._event_set is not None and XID_TOPIC not in self.problems

    def poll(self, request: PollRequest) -> PollResult:
        """Read the GPU. It counts as lost while any call answers that it needs a reset, even if others still work."""
        # To learn whether a reset is still needed, make every call again, including those that are seldom made.
        if self._reset_required:
            self._handle, self._is_identified, self._health_read_at = None, False, NEVER
            request = request._replace(with_processes=True)
            for caller in self._all_callers:
                caller.reset_required = False
        result = self._read(request)
        if not self._reset_required:
            return result
        health = result.gpu.health._replace(recovery_action=result.gpu.health.recovery_action or recovery.RESET)
        self.last_known = self.last_known._replace(health=health)
        return result._replace(gpu=self.last_known._replace(status="lost"))

    @property
    def _all_callers(self) -> list[NvmlCaller]:
        """The objects that make the NVML calls and track their errors: the GPU's, and each MIG instance's."""
        return [self._caller, *self._mig_callers.values()]

    @property
    def _reset_required(self) -> bool:
        """Whether any NVML call has answered that the GPU needs a reset."""
        return any(caller.reset_required for caller in self._all_callers)

    def _read(self, request: PollRequest) -> PollResult:
        """Open the GPU if need be, and read all that is due. The GPU is lost if its load cannot be read."""
        if self._handle is None:
            self._handle = self._caller.read("handle", self._position, self._open)
        if self._handle is None:  # calling NVML without a handle crashes the process
            return PollResult(self.last_known._replace(status="lost"))
        # The PCIe calls block for 20 ms each. The first poll makes them first, while gputop is still starting anyway.
        if self._health_read_at == NEVER:
            self._pcie_traffic = read_fields(self._caller, self._handle, fields.PCIE_TRAFFIC)
        if not self._is_identified:
            self._identify()
        events = self._read_xids()
        self._caller.begin_poll()
        load = read_fields(self._caller, self._handle, fields.LOAD)
        if self._caller.gpu_is_lost:
            self._handle = None  # after a reset, the GPU has another handle
            return PollResult(self.last_known._replace(status="lost"), events=events)

        device = self._device_with_memory(load.pop("memory_total_bytes", None))
        load |= self._rates.read(self._handle)
        health, mig, placements = self.last_known.health, self.last_known.mig, None
        if events or time.monotonic() - self._health_read_at >= request.health_every_s:
            health = self._read_health(has_pcie_counters="pcie_rx_mibs" in load)
        if request.with_processes:
            mig, mig_devices = self._read_mig_instances() if health.mig_mode else ((), [])
            gpu = NvmlDevice(self._handle, self._caller)
            placements = self._processes.read(gpu, mig_devices, gpu_is_idle=load.get("util_pct") == 0)
        self.last_known = Gpu(device, None, health, "ok", mig)
        return PollResult(Gpu(device, Reading(**self._pcie_traffic | load), health, "ok", mig), placements, events)

    def _open(self, position: int) -> Any:
        """Return NVML's handle of the GPU, or raise NVMLError.

        If permission is denied and the GPU was never identified before, also set `is_forbidden`, which hides it.
        """
        self.is_forbidden = False
        try:
            return nv.nvmlDeviceGetHandleByIndex(position)
        except nv.NVMLError as error:
            self.is_forbidden = error.value == nv.NVML_ERROR_NO_PERMISSION and not self.last_known.device.uuid
            raise

    def _identify(self) -> None:
        """Read the GPU's fixed facts into `last_known`. Every poll repeats this until the UUID has been read."""
        values = read_fields(self._caller, self._handle, fields.IDENTITY)
        values = {name: printable(value) if isinstance(value, str) else value for name, value in values.items()}
        self._is_identified = "uuid" in values
        known_uuid = self.last_known.device.uuid
        if known_uuid and values.get("uuid", known_uuid) != known_uuid:  # a driver restart put another card here
            self.last_known = Gpu(Device(self.index))
        self.last_known = self.last_known._replace(device=self.last_known.device._replace(**values))

    def _device_with_memory(self, total_bytes: int | None) -> Device:
        """Return the GPU's Device record with the memory size just read, or marked as sharing the host's memory."""
        device = self.last_known.device
        if total_bytes and total_bytes != device.memory_total_bytes:
            return device._replace(memory_total_bytes=total_bytes, unified_memory=False)
        if device.unified_memory is None and self._caller.is_unsupported(fields.MEMORY.topic):
            return device._replace(unified_memory=True)  # by nvml.h, such a GPU answers "not supported"
        return device

    def _read_health(self, has_pcie_counters: bool) -> Health:
        """Read the fields that seldom change. Also refresh the PCIe traffic, unless GPM counters give it."""
        is_first_read = self._health_read_at == NEVER  # the first poll has read the PCIe traffic already
        self._health_read_at = time.monotonic()
        health = Health(**read_fields(self._caller, self._handle, fields.HEALTH))
        if has_pcie_counters:
            self._pcie_traffic = {}
        elif not is_first_read:
            self._pcie_traffic = read_fields(self._caller, self._handle, fields.PCIE_TRAFFIC)
        return health

    def _read_xids(self) -> tuple[Event, ...]:
        """Return the Xid errors that the driver has queued since the last poll."""
        events = []
        for _ in range(MAX_EVENTS_PER_POLL):
            xid = self._caller.read(XID_TOPIC, self._handle, self._next_xid)
            if not xid:
                break
            events.append(Event("xid", self.index, xid.eventData))
        return tuple(events)

    def _next_xid(self, handle: Any) -> Any:
        """Return the next queued Xid event, subscribing on the first call. NVML raises a timeout if there is none."""
        if self._event_set is None:
            event_set = nv.nvmlEventSetCreate()
            try:
                nv.nvmlDeviceRegisterEvents(handle, nv.nvmlEventTypeXidCriticalError, event_set)
            except nv.NVMLError:
                nv.nvmlEventSetFree(event_set)
                raise
            self._event_set = event_set
        return nv.nvmlEventSetWait_v2(self._event_set, 0)

    def _read_mig_instances(self) -> tuple[tuple[MigInstance, ...], list[NvmlDevice]]:
        """Return the GPU's MIG instances and their handles, which are fetched anew because they can go stale."""
        instances, devices = [], []
        slot_count = self._caller.read("MIG instances", self._handle, fields.device_getter("MaxMigDeviceCount"))
        for slot in range(slot_count or 0):
            caller = self._mig_callers[slot]
            handle = caller.read("handle", slot, partial(nv.nvmlDeviceGetMigDeviceHandleByIndex, self._handle))
            values = {} if handle is None else read_fields(caller, handle, fields.MIG_INSTANCE)
            if "gpu_instance" in values:
                values.pop("memory_free_bytes", None)  # MigInstance has no such field
                instances.append(MigInstance(**values))
                devices.append(NvmlDevice(handle, caller))
        return tuple(instances), devices
