import shlex
import subprocess
from pathlib import Path

from gputop.cli.main import main


def test_bash_completes_commands_flags_values_and_files(capsys):
    assert main(["completion", "bash"]) == 0
    Path("script").write_text(capsys.readouterr().out)
    Path("run.jsonl.gz").touch()
    expected = {
        "adv": "advise",
        "--fail-on cr": "critical",
        "fit 7b --checkp": "--checkpointing",
        "whatif --to l40s": "l40s",
        "replay ru": "run.jsonl.gz",
    }
    for typed, completed in expected.items():
        words = ["gputop", *typed.split()]
        call = f"COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}; _shtab_gputop; echo ${{COMPREPLY[@]}}"
        done = subprocess.run(["bash", "-c", f"source ./script; {call}"], capture_output=True, text=True)
        assert done.stdout.split() == [completed], (typed, done.stderr)
