"""Hosts that are read through a program, such as ssh or srun, which runs `feed.sh` on them."""
