"""The rules, scored on simulated sessions that are built from how GPUs and jobs behave, not from the rules."""
