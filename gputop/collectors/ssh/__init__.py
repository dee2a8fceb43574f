"""Read other hosts by running `feed.sh` on them, through a program such as ssh or srun."""
