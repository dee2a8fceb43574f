"""Predictions of speed and memory, and the model shapes that they need. The rules and several commands use them."""
