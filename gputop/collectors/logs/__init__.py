"""Readers for the logs of nvidia-smi, DCGM, gpustat, tegrastats and W&B. `detect.open_log` opens one.

Each format has a file, and yields raw samples. `clock.py` then gives each raw sample its final time.
"""
