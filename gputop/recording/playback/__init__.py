"""Playing a recording, with pausing and seeking."""
