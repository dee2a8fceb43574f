"""Which other GPU would suit a job, and what it would cost to finish there."""
