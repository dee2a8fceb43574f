"""Readings of this machine's GPUs, with one backend for each maker."""
