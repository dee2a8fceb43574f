"""Child processes that gputop starts, and that must end when it does."""
