"""The process in which tracing happens."""

import gc
import os
from multiprocessing.connection import Connection

from gputop.errors import GputopError


def serve(descriptor: int) -> None:
    """Answer requests to trace a model's memory, which come on this socket, until the process is ended.

    A request is a ModelSource and the job's settings (a Recipe), or None in their place only to build the model. A
    reply is ("progress", share, text), ("answer", result), or an error's code and message.
    """
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    gc.set_threshold(200_000)  # the imports make millions of objects, and no garbage
    source, recipe = channel.recv()
    channel.send(("progress", None, "Importing PyTorch"))
    try:
        import torch  # noqa: F401
    except Exception as error:
        channel.send(("torch_missing", f"PyTorch cannot be imported: {error}"))
        return
    from gputop.pytorch.trace.tracing import Tracing

    tracing = None
    while True:
        if tracing is None or tracing.source != source:
            tracing = Tracing(source, lambda share, text: channel.send(("progress", share, text)))
        try:
            channel.send(("answer", tracing.trace(recipe) if recipe else tracing.build()))
        except GputopError as error:
            channel.send((error.code, str(error)))
        source, recipe = channel.recv()
