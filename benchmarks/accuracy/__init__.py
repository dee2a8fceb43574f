"""Fit the predictor to published measurements, and score it on what each fit left out."""
