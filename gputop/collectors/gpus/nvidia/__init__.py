"""NVIDIA GPUs, read through NVML and its Python binding, pynvml."""
