"""Describe the MODEL of `gputop fit` and `gputop plan` from its config or its checkpoint's headers, not its weights."""
