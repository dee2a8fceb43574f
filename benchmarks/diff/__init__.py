"""How often `gputop diff` is right."""
