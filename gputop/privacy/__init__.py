"""Keeping secrets and terminal control codes out of what gputop shows, stores and shares."""
