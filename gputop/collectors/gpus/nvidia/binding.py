"""Check that `import pynvml` gives a binding that gputop can use, and say what to remove if it does not.

The right one comes with nvidia-ml-py. The old packages pynvml and nvidia-ml-py3 take the same import name and can hide
it, whatever version pip was asked for. So the backend imports the modules that call NVML only after
`require_binding` has passed, and commands that need no driver keep working.
"""

import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from gputop.errors import SourceError

PACKAGE = "nvidia-ml-py"
OLD_PACKAGES = ("pynvml", "nvidia-ml-py3")


def _import_error() -> Exception | None:
    """Import the modules that call NVML, and return the error if pynvml is broken or lacks a name that they use."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # recent releases of the package pynvml only warn that it is deprecated
            import pynvml  # noqa: F401
    except Exception as error:
        return error
    try:
        import_module("gputop.collectors.gpus.nvidia.driver")
        import_module("gputop.collectors.gpus.nvidia.reader")
    except AttributeError as error:
        return error
    return None


_IMPORT_ERROR = _import_error()


def require_binding() -> None:
    """Raise a SourceError that says how to repair the installation, unless pynvml can be used."""
    if _IMPORT_ERROR is not None:
        raise SourceError("bad-pynvml", _explanation()) from _IMPORT_ERROR


def _explanation() -> str:
    """Return a message that says which pynvml was imported, and which pip commands replace it."""
    pip = f"{sys.executable} -m pip"
    reinstall = f"{pip} install --upgrade --force-reinstall {PACKAGE}"
    spec = find_spec("pynvml")
    if spec is None or spec.origin is None:
        return f"The package {PACKAGE}, through which gputop reads the driver, is missing. Run `{reinstall}`."
    imported = f"Python imported an outdated or broken pynvml from {spec.origin}"
    owners = [package for package in (*OLD_PACKAGES, PACKAGE) if _has_installed(package, Path(spec.origin))]
    if owners == [PACKAGE]:
        return f"{imported}, of the package {PACKAGE}. Run `{reinstall}`."
    if owners:  # removing nvidia-ml-py3 also deletes the file that it shares with nvidia-ml-py
        return f"{imported}, of the package {owners[0]}. Run `{pip} uninstall {owners[0]}`, and then `{reinstall}`."
    return (
        f"{imported}, in place of the one from {PACKAGE}. Remove that file, or run "
        f"`{pip} uninstall {' '.join(OLD_PACKAGES)}`, and then `{reinstall}`."
    )


def _has_installed(package: str, file: Path) -> bool:
    """Return whether the package is installed in the folder from which the file was imported."""
    from importlib.metadata import distributions

    site = file.parent.parent if file.name == "__init__.py" else file.parent
    for installed in distributions(name=package, path=[str(site)]):
        if installed.files is None or any(site / listed_file == file for listed_file in installed.files):
            return True
    return False
