"""top for GPUs that also tells you what to do.

The commands, flags, JSON, config, snapshots and the names below are the stable interface. Modules are internal.
"""

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from typing import Any

    from gputop.api import Advice, Snapshot, open_snapshot, read
    from gputop.errors import GputopError, SourceError
    from gputop.estimate.ranges import Estimate
    from gputop.pytorch.api import Probing
    from gputop.samples import Sample

__version__ = "0.1.0"
__all__ = [
    "Advice",
    "Estimate",
    "GputopError",
    "Sample",
    "Snapshot",
    "SourceError",
    "__version__",
    "lightning_callback",
    "open_snapshot",
    "probe",
    "read",
    "trainer_callback",
]

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name

    def __getattr__(name: str) -> object:
        """Import a public name on its first use, so that `import gputop` itself stays quick."""
        if name not in __all__:
            raise AttributeError(f"module 'gputop' has no attribute {name!r}")
        from gputop import api, errors

        return getattr(errors if name.endswith("Error") else api, name)

    def __dir__() -> list[str]:
        """Return the public names, including those that are not imported yet."""
        return __all__


def probe() -> "Probing":
    """Return a context manager that reports on the code in its block, as `gputop run` does on a whole command.

    with gputop.probe() as probe:
        for batch in batches:
            ...
            probe.step(samples=len(batch))  # optional where a PyTorch model or optimizer marks the steps
    """
    from gputop.pytorch.api import Probing

    return Probing()


def trainer_callback() -> "Any":
    """Return a Hugging Face callback that times a run's steps and reports on them, as `gputop.probe()` does.

    Use it as `Trainer(..., callbacks=[gputop.trainer_callback()])`.
    """
    from gputop.pytorch.trainer import GputopCallback

    return GputopCallback()


def lightning_callback() -> "Any":
    """Return a Lightning callback that times a run's steps and reports on them, as `gputop.probe()` does.

    Use it as `Trainer(callbacks=[gputop.lightning_callback()])`.
    """
    from gputop.pytorch.lightning import GputopCallback

    return GputopCallback()
