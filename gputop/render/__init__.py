"""A session as lines of styled text, for the monitor and for plain output alike. Nothing here knows Textual."""
