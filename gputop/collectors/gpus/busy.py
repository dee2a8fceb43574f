"""When a GPU counts as in use by another job, for the commands that need one to themselves."""

# Both are more than a desktop takes.
BUSY_PCT = 20  # utilization
BUSY_SHARE = 0.15  # the fraction of memory in use
