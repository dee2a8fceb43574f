"""Other tools' logs: one file for each format, beside what they share. `detect` opens one."""
