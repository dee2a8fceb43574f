"""Sources of samples: the local driver and processes, files, and the demos."""
