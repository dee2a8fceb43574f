"""Estimate how much GPU memory a model needs, before it has run."""
