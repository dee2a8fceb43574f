"""One file or folder for each command, with its flags, logic, text and JSON. Commands never import one another."""
