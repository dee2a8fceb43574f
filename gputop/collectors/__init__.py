"""Sources of samples: this machine, other hosts over ssh, Slurm, Prometheus, inference servers and log files."""
