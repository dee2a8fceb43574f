"""From samples to phases and advice. No I/O and no wall clock, so a replay gives what the live run gave."""
