"""The list of the advisor's rules, and what the rest of gputop needs to know about each.

To add a rule with the id `fan-stopped`, write the function `fan_stopped(observation, earlier)` in
`advisor/rules/fan_stopped.py`, and add `Rule("fan-stopped", "Fan")` below. The file is imported when the rule first
runs. The list lies outside `advisor/` because the config, which the advisor reads, checks `mute` against it.
"""

from typing import Literal, NamedTuple

Need = Literal[
    "gpu",  # there are GPU readings; without this need, a rule also runs on a probed job or a server that has none
    "job",  # the GPU is in use
    "ended job",  # the job has just ended; no other rule runs on such a job
    "probe",  # the probe runs inside the job
    "costly setting",  # the job is known to use checkpointing, eager attention or quantized weights
    "server",  # the job is an inference server whose metrics are read
    "no server",  # it is not such a server, for which `advisor/rules/server/` has versions of the built-in rules
    "timestamps",  # the readings have real times; without them the rule runs, but its advice is not shown
    "steady load",  # the load is stable, and no earlier finding distorts it; otherwise the user is told why not
]


class Hold(NamedTuple):
    """Marks a rule whose problem distorts the GPU's load, as throttling does.

    While that rule reports `least_severity` or worse, the rules that need a "steady load", such as those on the batch
    size and the choice of GPU, give no advice. It must be listed before all of them.
    """

    reason: str  # completes their message, "Not judged while …"
    least_severity: Literal["warning", "suggestion"] = "suggestion"
    withdraws: bool = False  # it explains low utilization, so the job's earlier advice on its batch or GPU was wrong


class Rule(NamedTuple):
    """The description of one advice rule, which checks for one problem. Only the id and the topic are required."""

    id: str  # as in the config, the JSON and the metrics
    topic: str  # the label before its remarks on screen, of at most 11 characters
    needs: tuple[Need, ...] = ("gpu",)
    holds_sizing: Hold | None = None  # set if its problem should suspend advice on batch size, precision and GPU
    silences: tuple[str, ...] = ()  # later rules that do not run while this one has advice to act on
    status_word: str | None = None  # for a job or host with this finding, in a fleet's tables; by default, the topic
    severity_if_it_lasts: Literal["critical", "warning"] | None = None  # reached only once the trouble persists

    # What kind of trouble it finds.
    is_hardware: bool = False  # it is about a GPU, whichever job runs there
    is_throttling: bool = False
    is_fault: bool = False  # something is broken, as against badly tuned
    is_fatal: bool = False  # the job will not finish, however fast it runs
    is_optional: bool = False  # it offers a trade-off, which is no reason to flag a healthy job
    is_free_change: bool = False  # it changes one of the job's settings. Such advice is listed by its gain
    chooses_gpu: bool = False  # it advises which GPU to use; a job hears from only one such rule at a time
    leaves_gpu_waiting: bool = False  # the GPU waits, so utilization or power should rise once it is fixed
    waits_at_full_utilization: bool = False  # the waiting GPUs may spin, and then only their power shows it

    # How wasted GPU time is attributed to it.
    explains_waste: tuple[str, ...] = ()  # of the causes "idle", "stalled", "gaps", "paused" and "lost"
    slowdown: Literal["measured", "predicted"] | None = None  # set if the time that a fix would save is waste


_THROTTLED = Hold("a GPU of the job is throttled")
_TIMED_JOB: tuple[Need, ...] = ("gpu", "no server", "timestamps")
_SIZING: tuple[Need, ...] = ("job", "no server", "steady load")
_SETTING: tuple[Need, ...] = ("gpu", "job", "no server", "costly setting")

# The most urgent first. They run in this order, and each sees the findings of those before it.
_RULES = (
    Rule(
        "gpu-fault",
        "Hardware",
        status_word="faulty",
        is_hardware=True,
        is_fault=True,
        is_fatal=True,
        explains_waste=("lost",),
    ),
    Rule("job-died", "Ending", needs=("ended job",), status_word="died", is_fault=True, is_fatal=True),
    Rule("nan-loss", "Loss", needs=("job",), status_word="NaN loss", is_fault=True),
    Rule(
        "thermal-throttle",
        "Heat",
        holds_sizing=_THROTTLED,
        status_word="hot",
        severity_if_it_lasts="warning",
        is_hardware=True,
        is_throttling=True,
        is_fault=True,
        slowdown="measured",
    ),
    Rule(
        "power-throttle",
        "Power",
        holds_sizing=_THROTTLED,
        status_word="throttled",
        severity_if_it_lasts="warning",
        is_hardware=True,
        is_throttling=True,
        is_fault=True,
        slowdown="measured",
    ),
    Rule(
        "link-degraded",
        "Link",
        holds_sizing=Hold("a link is degraded", "warning"),
        status_word="slow link",
        is_hardware=True,
        is_fault=True,
        slowdown="measured",
    ),
    Rule(
        "hang",
        "Progress",
        needs=("no server", "timestamps"),
        holds_sizing=Hold("the job is hung"),
        silences=("host-bound", "input-starved", "pause-overhead"),
        status_word="hung",
        severity_if_it_lasts="critical",
        is_fault=True,
        is_fatal=True,
        explains_waste=("idle", "stalled"),
    ),
    Rule(
        "on-cpu",
        "Device",
        needs=("job", "timestamps"),
        holds_sizing=Hold("the job computes on the CPU", withdraws=True),
        silences=("taking-turns", "idle-holder", "slowdown", "pause-overhead"),
        status_word="on the CPU",
        leaves_gpu_waiting=True,
        explains_waste=("idle", "gaps"),
    ),
    Rule(
        "taking-turns",
        "Model split",
        needs=("gpu", "job", "no server"),
        holds_sizing=Hold("the GPUs take turns", withdraws=True),
        silences=("straggler", "input-starved", "pause-overhead"),
        status_word="in turns",
        leaves_gpu_waiting=True,
        explains_waste=("gaps", "paused"),
    ),
    Rule("stray-context", "Contexts", needs=("gpu", "job"), status_word="stray memory"),
    Rule(
        "straggler",
        "Ranks",
        needs=("no server",),
        holds_sizing=Hold("one rank slows the others"),
        silences=("input-starved", "pause-overhead"),
        status_word="straggler",
        leaves_gpu_waiting=True,
        waits_at_full_utilization=True,
        explains_waste=("gaps",),
        slowdown="measured",
    ),
    Rule(
        "idle-holder",
        "Idle",
        needs=_TIMED_JOB,
        holds_sizing=Hold("the GPU is idle", "warning"),
        silences=("pause-overhead",),
        severity_if_it_lasts="warning",
        explains_waste=("idle",),
    ),
    Rule("memory-leak", "Leak", needs=("gpu", "timestamps"), status_word="leaking", is_fault=True, is_fatal=True),
    Rule("memory-pressure", "Memory", needs=("no server", "timestamps"), is_fault=True),
    Rule(
        "slowdown",
        "Slowdown",
        needs=("job", "no server", "timestamps"),
        holds_sizing=Hold("the job is slower than it was", withdraws=True),
        status_word="slowing",
        leaves_gpu_waiting=True,
        explains_waste=("gaps",),
    ),
    Rule(
        "host-bound",
        "Host code",
        needs=("job", "no server"),
        holds_sizing=Hold("the GPU waits for the host"),
        status_word="starved",
        leaves_gpu_waiting=True,
        explains_waste=("gaps",),
    ),
    Rule(
        "input-starved",
        "Input",
        needs=("job", "no server"),
        holds_sizing=Hold("the GPU waits for the host"),
        status_word="starved",
        leaves_gpu_waiting=True,
        explains_waste=("gaps",),
    ),
    Rule(
        "pause-overhead",
        "Pauses",
        needs=_TIMED_JOB,
        holds_sizing=Hold("pauses take much of the time", "warning"),
        leaves_gpu_waiting=True,
        waits_at_full_utilization=True,
        explains_waste=("paused",),
    ),
    Rule("barely-used", "Load", needs=("job", *_TIMED_JOB), status_word="underused", leaves_gpu_waiting=True),
    Rule("padding", "Padding", needs=("probe", "no server"), is_free_change=True),
    Rule("precision", "Precision", needs=_SIZING, is_free_change=True, slowdown="predicted"),
    Rule("gradient-checkpointing", "Recompute", needs=_SETTING, is_free_change=True, slowdown="predicted"),
    Rule("attention", "Attention", needs=_SETTING, is_free_change=True, slowdown="predicted"),
    Rule("quantization", "Weights", needs=_SETTING, is_free_change=True, slowdown="predicted"),
    Rule("batch-size", "Batch size", needs=_SIZING, is_free_change=True, leaves_gpu_waiting=True, slowdown="predicted"),
    Rule(
        "gpu-downgrade", "GPU", needs=("gpu", *_SIZING), status_word="oversized", chooses_gpu=True, slowdown="predicted"
    ),
    Rule("gpu-upgrade", "GPU", needs=("gpu", *_SIZING), is_optional=True, chooses_gpu=True),
    Rule("power-cap", "Energy", needs=("gpu", *_SIZING), is_optional=True),
)
RULES = {rule.id: rule for rule in _RULES}
RULE_IDS = tuple(RULES)
