"""Recordings: the snapshot format, the recorder's history, and playback."""
