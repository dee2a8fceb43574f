"""Estimate how long a transformer's training step takes, from its dimensions and settings."""
