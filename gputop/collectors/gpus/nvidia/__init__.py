"""NVML, through pynvml. Every call here may block for good, so none runs on the event loop."""
