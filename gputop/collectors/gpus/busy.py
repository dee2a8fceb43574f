"""When a GPU counts as in use by another job, for the commands that need one to themselves."""

BUSY_PCT, BUSY_SHARE = 20, 0.15  # of the time and of the memory: more than a desktop takes
