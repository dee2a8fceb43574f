"""Read a running job's progress from its output, and how it ended. Nothing here reads a pipe or a terminal."""
