"""One Slurm job: where it runs, which GPUs are its own, and until when."""
