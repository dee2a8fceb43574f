"""One GPU, poll by poll."""

import math
import time
from collections import defaultdict
from functools import partial
from typing import Any

import pynvml as nv

from gputop import recovery
from gputop.collectors.gpus.nvidia import fields
from gputop.collectors.gpus.nvidia.calls import Calls
from gputop.collectors.gpus.nvidia.fields import read_fields
from gputop.collectors.gpus.nvidia.listing import Listing
from gputop.collectors.gpus.nvidia.polls import Poll, Wanted
from gputop.collectors.gpus.nvidia.rates import Rates
from gputop.privacy.redact import printable
from gputop.samples import Device, Event, Gpu, Health, MigInstance, Reading

XID_EVENTS = "Xid events"
MAX_EVENTS_PER_POLL = 16


class GpuReader:
    def __init__(self, index: int, last_known: Gpu | None = None) -> None:
        self.calls = Calls()
        self.last_known = last_known or Gpu(Device(index))
        self.is_forbidden = False  # the driver counts it, but it is not this user's to open
        self._is_identified = False
        self._index = index
        self._handle: Any = None
        self._event_set: Any = None
        self._rates = Rates(self.calls)
        self._listing = Listing(index, self.calls)
        self._health_at = -math.inf
        self._pcie_traffic: dict[str, Any] = {}
        self._instance_calls: dict[int, Calls] = defaultdict(Calls)
        self._instances: list[tuple[Any, Calls]] = []

    @property
    def hears_xids(self) -> bool:
        return self._event_set is not None and XID_EVENTS not in self.calls.problems

    def poll(self, wanted: Wanted) -> Poll:
        """Read the GPU. It counts as lost while any call answers that it needs a reset, even if others still work."""
        if self._reset_required:  # repeat every call, since the one that said so may be one that is seldom made
            self._handle, self._is_identified, self._health_at = None, False, -math.inf
            wanted = wanted._replace(processes=True)
            for calls in self._all_calls:
                calls.reset_required = False
        poll = self._read(wanted)
        if not self._reset_required:
            return poll
        health = poll.gpu.health._replace(recovery_action=poll.gpu.health.recovery_action or recovery.RESET)
        self.last_known = self.last_known._replace(health=health)
        return poll._replace(gpu=self.last_known._replace(status="lost"))

    @property
    def _all_calls(self) -> list[Calls]:
        return [self.calls, *self._instance_calls.values()]

    @property
    def _reset_required(self) -> bool:
        return any(calls.reset_required for calls in self._all_calls)

    def _read(self, wanted: Wanted) -> Poll:
        calls = self.calls
        if self._handle is None:
            self._handle = calls.ask("handle", self._index, self._open)
        if self._handle is None:  # calling NVML without a handle crashes the process
            return Poll(self.last_known._replace(status="lost"))
        if is_first := self._health_at < 0:  # this only waits, which costs nothing while gputop is still starting
            self._pcie_traffic = read_fields(calls, self._handle, fields.PCIE_TRAFFIC)
        if not self._is_identified:
            self._identify()
        events = self._xids()
        calls.begin_poll()
        values = read_fields(calls, self._handle, fields.LOAD)
        if calls.lost:
            self._handle = None  # one that is reset comes back under another
            return Poll(self.last_known._replace(status="lost"), events=events)

        device, health, mig = self.last_known.device, self.last_known.health, self.last_known.mig
        if (total := values.pop("memory_total_bytes", None)) and total != device.memory_total_bytes:
            device = device._replace(memory_total_bytes=total, unified_memory=False)
        elif device.unified_memory is None and calls.is_unsupported(fields.MEMORY.topic):
            device = device._replace(unified_memory=True)  # nvml.h gives this answer for a GPU that shares the host's
        values |= self._rates.read(self._handle)
        if events or time.monotonic() - self._health_at >= wanted.health_every_s:
            self._health_at = time.monotonic()
            health = Health(**read_fields(calls, self._handle, fields.HEALTH))
            if "pcie_rx_mibs" in values:
                self._pcie_traffic = {}
            elif not is_first:
                self._pcie_traffic = read_fields(calls, self._handle, fields.PCIE_TRAFFIC)
        listed = None
        if wanted.processes:
            self._instances = []
            mig = self._mig_instances() if health.mig_mode else ()
            listed = self._listing.read(self._handle, self._instances, idle=values.get("util_pct") == 0)
        self.last_known = Gpu(device, None, health, "ok", mig)
        return Poll(Gpu(device, Reading(**self._pcie_traffic | values), health, "ok", mig), listed, events)

    def _open(self, index: int) -> Any:
        self.is_forbidden = False
        try:
            return nv.nvmlDeviceGetHandleByIndex(index)
        except nv.NVMLError as error:
            self.is_forbidden = error.value == nv.NVML_ERROR_NO_PERMISSION and not self.last_known.device.uuid
            raise

    def _identify(self) -> None:
        values = read_fields(self.calls, self._handle, fields.IDENTITY)
        values = {name: printable(value) if isinstance(value, str) else value for name, value in values.items()}
        self._is_identified, device = "uuid" in values, self.last_known.device
        if device.uuid and values.get("uuid", device.uuid) != device.uuid:  # another card, since the driver's restart
            self.last_known = Gpu(device := Device(self._index))
        self.last_known = self.last_known._replace(device=device._replace(**values))

    def _xids(self) -> tuple[Event, ...]:
        events: list[Event] = []
        while len(events) < MAX_EVENTS_PER_POLL and (data := self.calls.ask(XID_EVENTS, self._handle, self._next_xid)):
            events.append(Event("xid", self._index, data.eventData))
        return tuple(events)

    def _next_xid(self, handle: Any) -> Any:
        if self._event_set is None:
            event_set = nv.nvmlEventSetCreate()
            try:
                nv.nvmlDeviceRegisterEvents(handle, nv.nvmlEventTypeXidCriticalError, event_set)
            except nv.NVMLError:
                nv.nvmlEventSetFree(event_set)
                raise
            self._event_set = event_set
        return nv.nvmlEventSetWait_v2(self._event_set, 0)

    def _mig_instances(self) -> tuple[MigInstance, ...]:
        """Handles go stale when instances change, so they are fetched anew each time."""
        found = []
        for slot in range(self.calls.ask("MIG instances", self._handle, fields.call("MaxMigDeviceCount")) or 0):
            calls = self._instance_calls[slot]
            handle = calls.ask("handle", slot, partial(nv.nvmlDeviceGetMigDeviceHandleByIndex, self._handle))
            values = {} if handle is None else read_fields(calls, handle, fields.MIG_INSTANCE)
            if "gpu_instance" in values:
                values.pop("memory_free_bytes", None)
                found.append(MigInstance(**values))
                self._instances.append((handle, calls))
        return tuple(found)
