"""What `gputop fit` and `gputop plan` take as MODEL: read from its config or headers, never from its weights."""
