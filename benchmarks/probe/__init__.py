"""The probe against the timers of ordinary scripts, and what it costs."""
