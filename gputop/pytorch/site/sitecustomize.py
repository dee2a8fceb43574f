"""Arm gputop's probe, then hand over to the environment's own sitecustomize. Any Python version may run this."""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    __import__("gputop_probe").arm()

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_path for _path in sys.path if os.path.abspath(_path) != _here]
# Import the sitecustomize that this file was hiding. If there is none, `site` expects the error and says nothing.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
