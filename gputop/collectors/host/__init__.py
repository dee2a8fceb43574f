"""Readings of this machine's CPU, memory, disks and network."""
