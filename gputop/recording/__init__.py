"""The snapshot format, and importers for other tools' logs."""
