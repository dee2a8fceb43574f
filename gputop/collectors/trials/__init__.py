"""Running a command for `gputop tune`, watching it, and leaving nothing of it behind."""
