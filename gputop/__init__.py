"""top for GPUs that also tells you what to do.

The commands, flags, JSON, config and snapshots are the stable interface. Modules are internal.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
