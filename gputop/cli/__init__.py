"""One file a command. This is the only package that wires the others together."""
