"""A stand-in for the process in which `gputop bench` measures. Its figures are made up.

`python_that(...)` gives a path for --python. Each test gives its value, or does what a word says.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

H100 = {
    **{"matmul-fp32": 51, "matmul-tf32": 390, "matmul-fp16": 690, "matmul-bf16": 720, "matmul-fp8": 1250},
    **{"memory": 2950, "transfer-in": 52, "transfer-out": 51, "encoder-1": 1.9, "encoder-8": 2.4, "sustained": 680},
}
RTX_4090 = H100 | {"matmul-fp16": 165, "matmul-bf16": 168, "sustained": 160, "memory": 920}


def python_that(does, name="python"):
    """It leaves its pid and its environment in NAME.seen."""
    path = Path(name).absolute()
    path.with_suffix(".does").write_text(json.dumps(does))
    path.write_text(f"#!/bin/sh\nexec '{sys.executable}' -S '{__file__}' '{path}' \"$5\"\n")
    path.chmod(0o755)
    return str(path)


def say(say, **facts):
    print(json.dumps({"say": say, **facts}), flush=True)


def main(path, plan):
    does = json.loads(path.with_suffix(".does").read_text())
    path.with_suffix(".seen").write_text(json.dumps({"pid": os.getpid(), **os.environ}))
    say("imported", torch=does.get("torch", "2.13.0+simulated"), torch_cuda="13.0")
    if "refuses" in does:
        return say("refused", code=does["refuses"], detail="simulated")
    for test, seconds in plan.items():
        say("begin", test=test)
        deed = does[test]
        if deed == "hangs":
            print("." * 2**17, flush=True)  # more than a pipe holds, so all before it has been read
            path.with_suffix(".hangs").touch()
            time.sleep(600)
        elif deed in ("SIGSEGV", "SIGKILL"):
            os.kill(os.getpid(), getattr(signal, deed))
        elif isinstance(deed, str):
            say("end", outcome=deed, detail="simulated")
        else:
            time.sleep(seconds * does.get("takes_its_time", 0))
            size = does.get("size") or test.removeprefix("matmul-").replace("sustained", "bf16") + ", simulated"
            say("end", outcome="ok", values=[deed * (1 + (n % 3 - 1) / 200) for n in range(15)], size=size)
    return None


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
