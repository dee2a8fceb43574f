"""Read a running job's settings."""
