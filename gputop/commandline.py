"""Reads the kind of program, and an inference server's options, from a job's command line."""

import re
from typing import NamedTuple

from gputop.settings.command import is_known_option
from gputop.settings.resolve import settings_in

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp8", "int8", "int4")
_SERVERS = {
    "vLLM": r"(?:^|[ /])vllm(?: serve|\.entrypoints|$)|^VLLM::",
    "SGLang": r"sglang\.launch_server|(?:^|[ /])sglang(?: serve|$)|^sglang::",
    "TGI": r"text-generation-(?:launcher|server|router)",
    "Triton": r"(?:^|[ /])tritonserver(?: |$)",
    "Ollama": r"(?:^|/)ollama(?:_llama_server)?(?: |$)",
    "llama.cpp": r"(?:^|/)llama-server(?: |$)",
}
_SEQUENCES = r"--max[-_]num[-_]seqs|--max-running-requests"
_MEMORY_SHARE = r"--gpu[-_]memory[-_]utilization|--mem-fraction-static"
_FRACTION = r"(0?\.[0-9]{1,9}|1(?:\.0)?)(?= |$)"
_KV_DTYPE = r"--kv[-_]cache[-_]dtype[ =](auto|(?:nv|mx)?(?:fp|bf|int|b?float)\d\d?(?:_e\dm\d|_inc|_ds_mla)?)"
_TRAINING = re.compile(r"(?:train|fine[-_]?tun)\w{0,99}(?:\.py\b| |$)|--do[-_]train|--(?:lr|learning[-_]rate)[ =]")


class NumberOption(NamedTuple):
    """An option with a whole number as its value."""

    flag: str  # as it is written in the command, with its separator: "--batch-size " or "batch_size="
    value: int

    def set_to(self, value: int) -> str:
        """Return the option as it would be written with another value."""
        return f"{self.flag}{value}"


def inference_server(command: str) -> str | None:
    """Return the name of the inference server that the command runs, such as "vLLM", or None."""
    return next((name for name, pattern in _SERVERS.items() if re.search(pattern, command)), None)


def is_python(command: str) -> bool:
    """Return whether the command runs Python. Ray and others retitle their Python processes as name::role."""
    return bool(re.search(r"python|torch|\.py\b|ipykernel|::", command))


def sequences_option(command: str) -> NumberOption | None:
    """Return the option that limits how many sequences a server runs at once. If it is repeated, the last counts."""
    matches = re.findall(rf"(?:^| )((?:{_SEQUENCES})[ =])([0-9]{{1,9}})(?= |$)", command)
    return NumberOption(matches[-1][0], int(matches[-1][1])) if matches else None


def memory_share_option(command: str) -> float | None:
    """Return the share of GPU memory that a server is told to take, from 0 to 1."""
    match = re.search(rf"(?:^| )(?:{_MEMORY_SHARE})[ =]{_FRACTION}", command)
    return float(match[1]) if match else None


def kv_dtype_option(command: str) -> str | None:
    """Return the data type that a server is told to use for its KV cache."""
    match = re.search(rf"(?:^| ){_KV_DTYPE}", command)
    return match[1] if match else None


def shares_attention(command: str) -> bool:
    """Return whether SGLang uses data-parallel attention, which divides its limit on requests among the replicas."""
    return " --enable-dp-attention" in command


def server_options(command: str) -> list[str]:
    """Return the inference server options that gputop's advice depends on, as they are written in the command.

    They are the limit on sequences, the share of GPU memory, the KV cache's dtype and data-parallel attention.
    """
    options = rf"(?:{_SEQUENCES})[ =][0-9]+|(?:{_MEMORY_SHARE})[ =]{_FRACTION}|{_KV_DTYPE}|--enable-dp-attention"
    return [match[0] for match in re.finditer(options, command)]


def billions_in_name(model: str) -> float | None:
    """Return the billions of parameters that a model's name gives, such as 8 for Llama-3-8B.

    Return None for a mixture of experts whose name gives only an expert's share, as 8x7B and 17B-16E do.
    """
    name = model.rstrip("/")
    is_several_models = ", " in name
    is_mixture_of_experts = re.search(r"(?i)[0-9]x[0-9]|[-_][0-9]+e(?![a-z0-9])", name)
    if is_several_models or is_mixture_of_experts:
        return None
    # A number and a "B", as a word of their own. The 5B of 1_5B is the end of a decimal, and is not taken.
    sizes = re.findall(r"(?i)(?<![a-z0-9.])(?<![0-9]_(?=[0-9]b))([0-9]{1,4}(?:\.[0-9]{1,2})?)b(?![a-z0-9])", name)
    return max(map(float, sizes), default=None)


def without_batch(command: str) -> str:
    """Return the command without its batch and accumulation options, to recognise one job at two batch sizes."""
    for option in settings_in(command).options:
        if option.setting in ("batch_size", "accumulation_steps") and option.is_given:
            flag = re.escape(option.form.removesuffix("{}"))
            command = re.sub(rf"(?:^| ){flag}[0-9]+(?= |$)", "", command)
    return command


def says_training(command: str) -> bool:
    """Return whether the command names training or fine-tuning, or sets a learning rate."""
    return bool(_TRAINING.search(command))


def says_inference(command: str) -> bool:
    """Return whether the command runs a script named for evaluation or inference, and does not train."""
    is_named_so = re.search(r"(?:eval|infer|predict|embed|transcrib)\w{0,99}\.py\b", command)
    return bool(is_named_so) and not says_training(command)


def says_serving(command: str) -> bool:
    """Return whether the command looks like that of some web server, and does not train."""
    return bool(re.search(r"serve|uvicorn|gunicorn|--port[ =]", command)) and not says_training(command)


def is_interactive(command: str) -> bool:
    """Return whether the command is a notebook kernel or an interactive Python."""
    return bool(re.search(r"ipykernel|ipython|marimo|(?:^|/)python[\d.]*(?: -i\b|$)", command))


def splits_layers(command: str) -> bool:
    """Return whether the command asks for a model's layers to be spread over the GPUs of one process."""
    return bool(re.search(r"device[-_]map[ =](?:auto|balanced|sequential)|parallelize=True", command))


def says_preparing(command: str) -> bool:
    """Return whether the command runs a script that is named for work on files, which needs no GPU."""
    return bool(re.search(r"(?:preproc|prepare|tokeniz|convert|download|export|merge)\w{0,99}\.py\b", command))


def is_setting(text: str) -> bool:
    """Return whether the text is exactly one training or serving option that gputop knows, such as `--bs 32`.

    Such text is safe to show when secrets are masked: apart from a prefix with dots, as in `data.batch_size=32`, it is
    made of fixed words and numbers alone.
    """
    server_option = rf"(?:{_SEQUENCES})[ =][0-9]{{1,9}}|(?:{_MEMORY_SHARE})[ =]{_FRACTION}|{_KV_DTYPE}"
    return bool(re.fullmatch(server_option, text)) or is_known_option(text)


# Stand-ins for a command line that is kept private. Each word makes the function beside it give the same answer.
_STAND_IN_WORDS = {
    says_training: "training",
    says_inference: "inferring.py",
    says_serving: "serves",
    is_interactive: "ipython",
    splits_layers: "device_map=auto",
    says_preparing: "prepares.py",
}
_SERVER_WORDS = {
    "vLLM": "vllm.entrypoints",
    "SGLang": "sglang.launch_server",
    "TGI": "text-generation-router",
    "Triton": "tritonserver",
    "Ollama": "/ollama",
    "llama.cpp": "/llama-server",
}


def kind_words(command: str) -> list[str]:
    """Return words to put in place of a private command, which say only what kind of program it runs.

    Tests such as `says_training` and `inference_server` give the same answer for these words as for the command, so the
    advice stays the same after the command is hidden.
    """
    words = [word for matches, word in _STAND_IN_WORDS.items() if matches(command)]
    if server := inference_server(command):
        words.append(_SERVER_WORDS[server])
    return words


def traits(command: str) -> str:
    """Return a stand-in for a command that must stay private, such as "python-program training batch_size=32".

    It keeps only what gputop's advice reads from a command: the kind of program, the precision and the batch size.
    """
    words = ["python-program" if is_python(command) else "other-program", *kind_words(command)]
    settings = settings_in(command)
    words += [f"{name}={settings.value(name)}" for name in ("precision", "batch_size") if settings.get(name)]
    return " ".join(words)
