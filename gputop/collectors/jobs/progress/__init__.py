"""Read a running job's progress."""
