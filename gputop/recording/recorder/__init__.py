"""The flight recorder's folder: how its segments and journals are named, written and read."""
