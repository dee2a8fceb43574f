"""Results for standard output: JSON and plain text."""
