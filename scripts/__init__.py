"""Tools for working on gputop. They are not installed."""
