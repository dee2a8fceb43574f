"""Read a running job's Python stacks."""
