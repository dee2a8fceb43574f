"""What each Xid error of NVIDIA's driver means, and what to do about it.

The codes and their classes of action are those of NVIDIA's Xid catalog (docs.nvidia.com/deploy/xid-errors), read in
the copy that leptonai/gpud made of it on 2025-10-29. The catalog gives no action for the codes from 162 on, so these
are classed by their names, and the names from 173 on are from nverror.h in NVIDIA's open kernel modules, version 595.
"""

from typing import NamedTuple

from gputop.advisor.advice import Severity

KERNEL_LOG = "sudo dmesg | grep -i xid"


class Response(NamedTuple):
    """How serious a fault is, and what the user should do."""

    severity: Severity
    action: str
    paste: str | None = KERNEL_LOG


RESET = Response("critical", "Move the job to another GPU, and have this one reset. The kernel log has the cause.")
REBOOT = Response("critical", "Move the job to another node, and have this one rebooted. The kernel log has the cause.")
RESET_IF_FATAL = Response(
    "critical", "If the kernel log calls the error fatal, move the job to another GPU and have this one reset."
)
FOLLOW_DRIVER = Response(
    "critical", "The kernel log names the action, such as a reset or a reboot. Start no job here until it is done."
)
CHECK_CABLES = Response("critical", "Have the card's power cables checked.")
RESTART_VM = Response("critical", "Restart the virtual machine.")
RESTART_JOB = Response("warning", "Restart the program that it stopped. The GPU needs no reset.")
DEBUG_JOB = Response(
    "warning", "This is usually the program's fault. Rerun it with CUDA_LAUNCH_BLOCKING=1 to find the kernel.", None
)
UPDATE_DRIVER = Response("warning", "Have the vGPU drivers of the host and the guest updated to matching versions.")
INVESTIGATE = Response("warning", "Check that the job still makes progress, and read the kernel log.")
RESET_LATER = Response("suggestion", "The job can go on. Have the GPU reset before the next one.")
IGNORE = Response("info", "No action is needed, unless it keeps coming back.", None)


class Xid(NamedTuple):
    """The meaning of one Xid code, and the response to it."""

    meaning: str
    response: Response


_COPY_ENGINES = (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136))
_VIDEO_DECODERS = (68, 83, 84, 88, 89, 96, 97, 98)
_JPEG_DECODERS = (82, *range(99, 106))
_CATALOG: dict[Response, dict[int, str]] = {
    RESET: {
        46: "the GPU timed out and stopped working",
        48: "a memory error that ECC could not correct",
        62: "its micro-controller halted",
        64: "a row of memory could not be replaced",
        95: "a memory error that could not be contained",
        109: "a switch between two programs timed out",
        110: "a security fault",
        119: "its firmware stopped answering",
        120: "its firmware failed",
        136: "an NVLink could not be brought up",
        140: "a memory error that could not be recovered",
        143: "the GPU failed to start",
        155: "software took an NVLink down",
        156: "a faulty compute unit is to be retired",
        158: "a fatal timeout inside the GPU",
        167: "a fatal timeout on the PCIe link",
        169: "its security micro-controller halted",
        171: "an error in its main memory that ECC could not correct",
        172: "an error in its on-chip memory that ECC could not correct",
        173: "the NVLink-C2C link to the CPU failed",
    },
    REBOOT: {79: "it fell off the bus"},
    # Each of these has fatal kinds, and most have harmless ones too. Only the kernel log says which kind it was.
    RESET_IF_FATAL: dict.fromkeys((74, 144, 145, 146, 149, 150), "an NVLink error"),
    FOLLOW_DRIVER: {154: "the driver changed the recovery action that it asks for"},
    CHECK_CABLES: {54: "an extra power cable is not connected"},
    RESTART_VM: {151: "confidential computing could not change its keys"},
    RESTART_JOB: {
        8: "a program's work timed out",
        60: "the video processor raised an exception",
        94: "a memory error that ended one program",
        **dict.fromkeys(_COPY_ENGINES, "a copy engine failed"),
        **dict.fromkeys(_VIDEO_DECODERS, "a video decoder failed"),
        **dict.fromkeys(_JPEG_DECODERS, "a JPEG decoder failed"),
        **dict.fromkeys((86, 139), "the optical flow unit failed"),
    },
    DEBUG_JOB: {
        13: "a kernel raised an exception",
        31: "a kernel used a bad address",
        43: "a program was stopped by its own fault",  # the catalog ignores it: the GPU is fine, but the job is not
        69: "a program sent a command that the GPU does not accept",
        80: "commands reached the GPU corrupted",
        **dict.fromkeys((11, 25, 32), "a program's stream of commands was invalid"),
    },
    UPDATE_DRIVER: {78: "a vGPU could not start"},
    INVESTIGATE: {
        92: "many corrected memory errors",  # the catalog asks for no reset, but for a report to the vendor
        142: "a video encoder failed",
        159: "an error on the link to the CPU",
        163: "power smoothing switched itself off",
        168: "errors in protected memory have reduced its capacity",
        174: "the driver ended a program",
        175: "an error in the memory subsystem",
        176: "corrected errors on the PCIe link",
        **dict.fromkeys((147, 148), "an NVLink error that is not fatal"),
        **dict.fromkeys((166, 170), "an error on an encrypted NVLink"),
    },
    RESET_LATER: {63: "a row of memory is to be replaced"},
    IGNORE: {
        44: "a fault during a switch between two programs",
        45: "a program's work was cleaned up, as after Ctrl-C",
        93: "its configuration memory has been written more often than planned",
        121: "corrected errors on the NVLink-C2C link to the CPU",
        141: "an error in CUDA's fast path",
        157: "a faulty compute unit could not be retired",
        160: "a faulty memory channel is to be retired",
        161: "a faulty memory channel could not be retired",
        162: "power smoothing is back on",
        **dict.fromkeys((14, 106, 107), "a test message"),
        **dict.fromkeys((37, 38), "an error in the driver's firmware"),
        **dict.fromkeys((66, 67), "the driver made an access that is not allowed"),
        **dict.fromkeys((108, 137), "another GPU refused an access over NVLink"),
        **dict.fromkeys((152, 153), "an error in the deep learning accelerator"),
        **dict.fromkeys((164, 165), "the circuit for power smoothing is wearing out"),
    },
}
_XIDS: dict[int | None, Xid] = {
    code: Xid(meaning, response) for response, meanings in _CATALOG.items() for code, meaning in meanings.items()
}
# The catalog marks every other code as unused since Ampere, and sends its readers to NVIDIA's support.
_UNLISTED = Xid("an error that NVIDIA's catalog does not describe", INVESTIGATE)


def look_up_xid(code: int | None) -> Xid:
    """Return what an Xid code means and what to do. A code that is not listed gets a cautious response."""
    return _XIDS.get(code, _UNLISTED)
