"""Live sessions: each sample from a source is recorded and added to the session."""
