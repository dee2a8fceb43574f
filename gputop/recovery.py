"""The recovery actions that NVIDIA's driver asks for after a fault. They are the values of `Health.recovery_action`."""

RESET, REBOOT, DRAIN_AND_RESET = "reset", "reboot", "drain-and-reset"
OTHER = "other"  # an action that a later driver has added
_BY_NUMBER = {  # nvmlDeviceGpuRecoveryAction_t in nvml.h
    1: RESET,
    2: REBOOT,
    3: "drain-p2p",
    4: DRAIN_AND_RESET,
    5: "recover-imex-domain",
    6: "bus-reset",
    7: REBOOT,
}
HIGHEST_NUMBER = 255  # a larger number is garbage, or DCGM's mark for a missing value


def action_of_number(number: int) -> str | None:
    """Return the recovery action with this number in NVML and DCGM, or None for 0 (none needed) or for garbage."""
    return _BY_NUMBER.get(number, OTHER) if 0 < number <= HIGHEST_NUMBER else None


def action_of_text(text: str) -> str | None:
    """Return the action that a log gives by number, or in nvidia-smi's words, such as "Drain and Reset".

    Other words give None, because nvidia-smi also writes its own errors in that place.
    """
    if text.isdecimal():
        return action_of_number(int(text))
    words = text.lower().split()  # "GPU Reset" becomes "reset", and "Drain and Reset" becomes "drain-and-reset"
    name = "-".join(word for word in words if word not in ("gpu", "node", "system", "required"))
    return name if name in _BY_NUMBER.values() else None


def need_of(action: str) -> str:
    """Return a recovery action as the words that follow "The GPU needs", such as "a reset"."""
    if action == REBOOT:
        return "a reboot"
    return "a reset" if action.endswith(RESET) else "recovery"
