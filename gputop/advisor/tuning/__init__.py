"""What `gputop tune` decides: when a trial has settled, what to try next, and what to recommend."""
