"""Watch one Slurm job: find its nodes, which of their GPUs are its own, and when it ends."""
