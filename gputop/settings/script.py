"""Read what a Python script's source says about its settings. The source is parsed, and never run."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from gputop.samples.settings import COMMAND_LINE
from gputop.settings.entry import UNREADABLE, Entry

_TRAINER_CONFIG = r"(?:Seq2Seq)?TrainingArguments|(?:SFT|DPO|GRPO|KTO|Reward|RLOO)Config"
# Options of those classes that may be added, each with its default if the rest of the code cannot easily change it.
_TRAINER_DEFAULTS = {"gradient_accumulation_steps": "1", "dataloader_num_workers": "0", "bf16": None, "tf32": None}
_16_BIT_NAMES = ("bfloat16", "float16", "half", "autocast")
_PARSED_ARGUMENTS = r"\w*(?:args|cfg|config|opts?)"  # what scripts call the object that holds their settings


class Script(NamedTuple):
    """What a script's source shows."""

    words: frozenset[str]  # every identifier in it, and every word in its strings and comments
    flags: Sequence[Entry]  # those that it declares with argparse, with their defaults
    long_flags: Mapping[str, str]  # for each name of such a flag, the path of its entry: {"b": "batch-size"}
    constants: Sequence[Entry]  # its top-level variables
    trainer_arguments: Sequence[Entry]  # the constants that it passes to TrainingArguments, and those that it could
    uses_16_bits: bool  # its code names a 16-bit dtype or autocast
    overwritten: frozenset[str]  # the keys that its code sets after parsing, as `args.batch_size = 8` does


@lru_cache(maxsize=8)  # the jobs of a sweep share one script
def read_script(name: str, source: str) -> Script | None:
    """Return what a script's source shows, or None if it is not valid Python. `name` is how sources will call it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python would print its warnings about the job's code over the screen
            return _script_of(name, source, ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _script_of(name: str, source: str, tree: ast.Module) -> Script:
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    declarations = [call for call in calls if _last_name(call.func) == "add_argument" and _flag_names(call)]
    times_declared = Counter(_long_flag(call) for call in declarations)  # subcommands may declare one flag twice
    return Script(
        words=frozenset(re.findall(r"\w+", source)),
        flags=[_declared_flag(name, call) for call in declarations if times_declared[_long_flag(call)] == 1],
        long_flags={
            flag.lstrip("-"): _long_flag(call).lstrip("-") for call in declarations for flag in _flag_names(call)
        },
        constants=list(_constants(name, tree, nodes)),
        trainer_arguments=_trainer_arguments(name, calls),
        uses_16_bits=any(_last_name(node) in _16_BIT_NAMES for node in nodes),
        overwritten=frozenset(_overwritten_keys(nodes)),
    )


def _last_name(node: ast.AST) -> str:
    """Return "c" for the expression `c` or `a.b.c`, and "" for any other kind."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _text_of(node: ast.expr) -> str:
    """Return the value of a constant, or of a product of two whole numbers such as `5 * 8`, or else UNREADABLE."""
    match node:
        case ast.Constant(value):
            return str(value)
        case ast.BinOp(ast.Constant(int(left)), ast.Mult(), ast.Constant(int(right))):
            return str(left * right)
    return UNREADABLE


def _flag_names(call: ast.Call) -> list[str]:
    """Return the flags that a call of `add_argument` declares, such as ["-b", "--batch-size"]."""
    return [text for text in map(_text_of, call.args) if re.fullmatch(r"--?[A-Za-z][\w.-]*", text)]


def _long_flag(call: ast.Call) -> str:
    return max(_flag_names(call), key=len)


def _declared_flag(name: str, call: ast.Call) -> Entry:
    """Return the entry for the default of the flag that a call of `add_argument` declares."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    flag, action = _long_flag(call), keywords.get("action")
    is_bare = action is not None and _text_of(action) == "store_true"
    default = _text_of(keywords["default"]) if "default" in keywords else ("false" if is_bare else None)
    default = None if default == "None" else default  # the code then chooses
    # With another action, or with type=bool, which takes even "false" as true, gputop cannot write a value.
    is_unusual = (action is not None and not is_bare) or _last_name(keywords.get("type", call)) == "bool"
    place, form = None if is_unusual else COMMAND_LINE, flag if is_bare else flag + " {}"
    return Entry(flag.lstrip("-"), default, f"default in {name}:{call.lineno}", place, form, is_default=True)


def _constants(name: str, tree: ast.Module, nodes: Sequence[ast.AST]) -> Iterator[Entry]:
    """Yield the variables that are set at the top level. One that is also set elsewhere is unreadable."""
    times_set = Counter(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    top_level = set()
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(variable)], value) if times_set[variable] == 1:
                top_level.add(variable)
                place = f"{name}:{statement.lineno}"
                yield Entry(variable, _text_of(value), place, place, variable + " = {}")
    yield from (Entry(variable, UNREADABLE, name) for variable in times_set if variable not in top_level)


def _trainer_arguments(name: str, calls: Sequence[ast.Call]) -> list[Entry]:
    """Return the arguments of the TrainingArguments or TRL config that a script builds, if it builds only one."""
    configs = [call for call in calls if re.fullmatch(_TRAINER_CONFIG, _last_name(call.func))]
    if len(configs) != 1:
        return []
    keywords = {keyword.arg: keyword for keyword in configs[0].keywords}  # under None is any **mapping
    entries = []
    for key, keyword in keywords.items():
        if key and _text_of(keyword.value) != UNREADABLE:
            place = f"{name}:{keyword.lineno}"
            entries.append(Entry(key, _text_of(keyword.value), place, place, key + "={}"))
    for key, default in _TRAINER_DEFAULTS.items():
        if key not in keywords and None not in keywords:
            place = f"{_last_name(configs[0].func)} in {name}"
            entries.append(Entry(key, default, "default of Trainer", place, key + "={}", is_default=True))
    return entries


def _overwritten_keys(nodes: Sequence[ast.AST]) -> Iterator[str]:
    """Yield the keys that the code sets itself.

    A line such as `args.batch_size = args.batch_size // ranks` does not count, since the flag still decides the value.
    """
    for node in nodes:
        match node:
            case ast.Assign([ast.Attribute(owner, key)], value) if re.fullmatch(_PARSED_ARGUMENTS, _last_name(owner)):
                if key not in map(_last_name, ast.walk(value)):
                    yield key
            case ast.AugAssign(ast.Attribute(owner, key), ast.Mult()):
                yield key
            case ast.Call(ast.Name("Accelerator"), _, keywords):
                yield from (one.arg for one in keywords if one.arg and isinstance(one.value, ast.Constant))
            case ast.Call(ast.Attribute(_, "set_defaults"), _, keywords):
                yield from (keyword.arg for keyword in keywords if keyword.arg)
