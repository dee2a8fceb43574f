"""The snapshot file format."""
