"""Draw several hosts: the verdict, the heat map, waste by job and by user, and the advice."""
