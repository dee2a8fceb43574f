"""The flight recorder: its folder of segments, how they are written and read, and its journal and alerts."""
