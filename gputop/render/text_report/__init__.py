"""One frame of the monitor, and the summary of a session, as plain text."""
