"""Work out a job's settings from its command line, environment and files, and write changes in its own dialect.

This package does no I/O: files come through a callback. A job's settings pass through these steps:

1. `command`, `config_files` and `script` turn each source into entries, which are keys with their values as text.
2. `programs` recognises the program. `sources`, `defaults` and `distributed` put the entries in order of precedence.
3. `spellings` and `readings` say which setting an entry is. `resolve` decides each setting's value, and `implied` what
   they mean together.
4. `edits` writes a new value as a line to paste.

To support another program, add a row to `programs.PROGRAMS`, and any new keys to `spellings.SPELLINGS`.
"""
