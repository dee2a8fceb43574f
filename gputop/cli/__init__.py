"""The entry point, the shared flags, the choice of a source, and what several commands need to run a session."""
