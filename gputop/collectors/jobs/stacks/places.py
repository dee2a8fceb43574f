"""Reduce a stack to a `Place`: the user's own line, and what the thread does there."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from gputop.collectors.jobs.files import read_start
from gputop.privacy.redact import printable
from gputop.samples.stacks import Activity, Place

MAX_SOURCE_BYTES = 2**20
MAX_NAME_CHARS = 120
SOURCES_CACHED, PLACES_CACHED = 64, 2048


class Frame(NamedTuple):
    """One frame of a Python stack."""

    path: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # the outermost frame first

# The end of a match is where a library's own part of the path begins. The last two are editable installs.
_INSTALLED = re.compile(
    r".*/(?:site|dist)-packages/|.*/huggingface/modules/|.*/pytorch/(?=torch/)"
    r"|.*/(transformers|accelerate|peft|diffusers|datasets|(?:pytorch-)?lightning)/src/(?=\1/|lightning/)"
)
# The standard library, generated code, a console script, and gputop's probe.
_PLUMBING = re.compile(r"/lib(64)?/python3\.\d+t?/|^<(?!ipython|stdin)|/torchinductor_|/bin/[^/.]+$|/gputop_probe/")
_NOTEBOOK_CELL = re.compile(r"/ipykernel_\d+/\d+\.py$|^<ipython")
# Libraries that run the loop and call the user's code: trainers, and a notebook's kernel.
_TRAINER = re.compile(r"transformers/trainer|(trl|accelerate|(pytorch_)?lightning\w*|deepspeed|ignite|ipykernel)/")
_DECORATORS = ("inner", "wrapper", "wrapped", "decorate_context", "_fn", "_use_grad")
_VAGUE_NAMES = ("step", "__init__", "__call__")  # a call of one of these is shown with its file's name
_INLINE_FUNCTIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>", "<lambda>")

# These are matched against "path:function" of each frame, where a library's path starts at its package.
_COLLECTIVE = re.compile(r"torch/distributed/(distributed_c10d|_functional_collectives)\.py:(?!_|get_|is_)|horovod/")
_LOADER = re.compile(r"torch/utils/data/(dataloader\.py:(__next__|__iter__)|_utils/fetch\.py:)")
_LOADER_WAIT = re.compile(r"torch/utils/data/dataloader\.py:_(try_)?get_data")
_SAVING = re.compile(r".*:_?((maybe|do)_)?(save|upload|push_to_hub|((write|dump)_)?(checkpoint|ckpt))(_\w*)?$")
_EVALUATING = re.compile(r".*:(\w*_)?(eval|evaluate|evaluation|validate|validation)(_\w*)?$")
_STARTING = re.compile(r"<frozen importlib|torch/_dynamo/convert_frame\.py:")
_SYNC = re.compile(r".*:_?synchronize$|torch/_tensor\.py:__(format|repr|array)__$")
_MODEL = re.compile(
    r"torch/(nn|autograd|optim|amp|distributions|_functorch|_inductor|functional\.py|distributed/(fsdp|optim))|einops/"
    r"|.*:(\w+_)?(forward|backward)$|.*:(compute_loss|loss_fn|loss_function|criterion)$"
)
# A trainer calls these from within its optimizer or its wrapper of the model, but they are not the model.
_CALLBACK = re.compile(r".*:(on_\w+|(training|validation)_step)$")

# Calls of C functions have no frame, so they are recognized in the text of the line.
_SYNC_TEXT = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(|\bfloat\(loss")
_TENSOR_TEXT = re.compile(
    r"\b(torch|F)\.(?!tensor|as_tensor|from_numpy|stack|load)[\w.]+\(|\.grad\b|\.(to|cuda|[a-z]+_)\("
    r"|\bloss\w* = .*\.(mean|sum)\(| @ "
)
_HOST_WORK_TEXT = re.compile(r"\b(np\.|sleep\(|print\(|open\()")
_HOST_WORK_NAME = re.compile(r"log(?!it)|metric|token|plot|augment|process|__getitem__")


def _library_path(path: str) -> str | None:
    """Return the path of an installed library's file from its package on, or None if it is no such file."""
    match = _INSTALLED.match(path)
    return path[match.end() :] if match else None


class _FrameKind(NamedTuple):
    """What a frame's path and function say about it."""

    name: str  # "path:function", for the patterns above
    package: str | None  # None unless it is of an installed library
    is_users: bool


@lru_cache(maxsize=4096)
def _kind_of(path: str, function: str) -> _FrameKind:
    """Return whose code a function is."""
    library_path = _library_path(path)
    package = library_path.partition("/")[0].removesuffix(".py") if library_path else None
    is_users = library_path is None and not _PLUMBING.search(path)
    return _FrameKind(f"{library_path or path}:{function}", package, is_users)


class PlaceFinder:
    """Finds the places of one process's stacks."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._folder = ""
        with contextlib.suppress(OSError):  # it is another user's process, or has ended
            self._folder = os.readlink(f"/proc/{pid}/cwd")
        self._source_lines = lru_cache(SOURCES_CACHED)(self._read_source)
        self.place_of: Callable[[Stack], Place] = lru_cache(PLACES_CACHED)(self._find_place)

    def _find_place(self, whole_stack: Stack) -> Place:
        """Return the place of a stack, which must not be empty."""
        stack = _own_part(whole_stack)
        kinds = [_kind_of(frame.path, frame.function) for frame in stack]
        own = _own_frame_index(kinds)
        activity, call = _activity_and_call(stack, kinds, own)
        if activity in ("host", "evaluating") and call is None:
            activity, call = self._read_activity(stack[own], activity)
        named_frames = (frame for frame in stack[own::-1] if frame.function not in _INLINE_FUNCTIONS)
        function = next(named_frames, stack[own]).function
        file = self._short_path(stack[own].path)
        return Place(_clean(file), stack[own].line, _clean(function), activity, call, not kinds[own].is_users)

    def _read_activity(self, frame: Frame, default: Activity) -> tuple[Activity, str | None]:
        """Return what the text of a line shows it to do, and the call if it is one that waits for the GPU."""
        lines = self._source_lines(frame.path)
        text = lines[frame.line - 1].partition("#")[0] if 0 < frame.line <= len(lines) else ""
        if match := _SYNC_TEXT.search(text):
            return "sync", f".{match[1] or 'item'}()"
        is_host_work = _HOST_WORK_TEXT.search(text) or _HOST_WORK_NAME.search(frame.function)
        return "tensor" if _TENSOR_TEXT.search(text) and not is_host_work else default, None

    def _read_source(self, path: str) -> list[str]:
        """Return the lines of one of the process's source files, or one empty line if it cannot be read."""
        return read_start(self._pid, path, MAX_SOURCE_BYTES).decode(errors="replace").split("\n")

    def _short_path(self, path: str) -> str:
        """Return a path from the library's package or the job's folder on, or else only the file's name."""
        if _NOTEBOOK_CELL.search(path):
            return "notebook cell"
        relative_path = _library_path(path) or os.path.normpath(path)
        if self._folder:
            relative_path = relative_path.removeprefix(f"{self._folder}/")
        return os.path.basename(relative_path) if os.path.isabs(relative_path) else relative_path


def _clean(name: str) -> str:
    return printable(name[-MAX_NAME_CHARS:])


def _own_part(stack: Stack) -> Stack:
    """Return a stack without gputop's probe, and without the frames that a forked worker has from its parent."""
    worker_starts = [index for index, frame in enumerate(stack) if frame.function == "_worker_loop"]
    frames = stack[worker_starts[-1] :] if worker_starts else stack
    return tuple(frame for frame in frames if "/gputop_probe/" not in frame.path) or stack


def _own_frame_index(kinds: Sequence[_FrameKind]) -> int:
    """Return the index of the innermost frame in the user's own code.

    If there is none, as under axolotl, the outermost package other than torch stands in for the user's code.
    """
    program = next((kind.package for kind in kinds if kind.package not in (None, "torch")), None)
    users = [index for index, kind in enumerate(kinds) if kind.is_users]
    programs = [index for index, kind in enumerate(kinds) if program and kind.package == program]
    return (users or programs or [len(kinds) - 1])[-1]


def _activity_and_call(stack: Stack, kinds: Sequence[_FrameKind], own: int) -> tuple[Activity, str | None]:
    """Return what a stack's frames show the thread to do, and the library call that the frame at `own` is in."""

    def find(pattern: re.Pattern[str], start: int = 0) -> int | None:
        """Return the index of the outermost frame from `start` on that matches."""
        return next((index for index in range(start, len(kinds)) if pattern.match(kinds[index].name)), None)

    if (index := find(_COLLECTIVE, own)) is not None:
        return "collective", _clean(stack[index].function)
    if find(_LOADER_WAIT) is not None:
        return "loader-wait", "DataLoader"
    call = _library_call(stack, kinds, own)
    if (index := find(_LOADER)) is not None:
        return "loading", "DataLoader" if index > own else call
    if find(_STARTING) is not None or stack[0].function == "_worker_loop":
        return "framework", call
    if find(_SYNC, own) is not None:
        return "sync", call
    activity = _innermost_activity(kinds, own)
    if activity != "model" and find(_SAVING) is not None:
        return "saving", call
    return "evaluating" if activity == "host" and find(_EVALUATING) is not None else activity, call


def _innermost_activity(kinds: Sequence[_FrameKind], own: int) -> Activity:
    """Return whether the thread is in the model, in a trainer's bookkeeping, or in other work.

    The innermost frame that is either the model's or a callback decides, since trainers nest each within the other.
    """
    for kind in reversed(kinds):
        if _MODEL.match(kind.name):
            return "model"
        if _CALLBACK.match(kind.name) or _TRAINER.match(kind.name):
            break
    called = kinds[own + 1 :]
    is_in_trainer = any(_TRAINER.match(kind.name) for kind in called)
    return "framework" if is_in_trainer else "host"


def _library_call(stack: Stack, kinds: Sequence[_FrameKind], own: int) -> str | None:
    """Return the name of the library function that the frame at `own` calls, such as "torch.save", or None.

    For a call of a trainer, it is the function that the trainer calls in turn.
    """
    called = range(own + 1, len(stack))
    if not called:
        return None
    trainer_frames = [index for index in called if _TRAINER.match(kinds[index].name)]
    index = min(trainer_frames[-1] + 1, called[-1]) if trainer_frames else called[0]
    while index < called[-1] and stack[index].function in _DECORATORS:
        index += 1
    path, _, function = stack[index]
    if function in ("_wrapped_call_impl", "_call_impl"):
        return "forward"
    module = kinds[index].package or re.sub(r".*/python3[^/]*/|^<frozen |[/.>].*", "", path)
    if kinds[index].package and function in _VAGUE_NAMES:
        module += f".{os.path.basename(path).removesuffix('.py')}"
    return _clean(f"{module}.{function}" if module else function)
