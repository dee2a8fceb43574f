"""The running state of one host, built from its samples in order."""
