import re

import pytest

import gputop.commands
from gputop.cli.command_list import COMMANDS, Command
from gputop.cli.main import main
from tests.support import ROOT

HELLO = """
SHARED_FLAGS = ("know",)
EXAMPLES = "  gputop hello Ada    greet Ada"

def add_arguments(parser):
    parser.add_argument("name", metavar="NAME")
    parser.add_argument_group("style").add_argument("--interval", help="replaces the shared flag")

def run(args):
    print(args.name, args.price, args.interval)
    return 7
"""


def help_text(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_a_new_command_takes_one_file_and_one_line(tmp_path, monkeypatch, capsys):
    (tmp_path / "hello.py").write_text(HELLO)
    monkeypatch.setattr(gputop.commands, "__path__", [*gputop.commands.__path__, str(tmp_path)])
    monkeypatch.setitem(COMMANDS, "hello", Command("NAME", "greet someone"))

    assert main(["--price", "2", "hello", "Ada", "--interval", "slow", "--light"]) == 7
    assert capsys.readouterr().out == "Ada 2.0 slow\n"
    assert main(["hello", "Ada", "--ssh", "node1"]) == 2
    assert "ssh HOST gputop hello" in capsys.readouterr().err
    assert "greet someone" in help_text(capsys, "--help")
    own_help = help_text(capsys, "hello", "--help")
    assert "greet Ada" in own_help and "--price" in own_help and "--export" not in own_help
    assert main(["completion", "bash"]) == 0 and "hello" in capsys.readouterr().out


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)], ids=" ".join)
def test_every_help_opens_with_examples_of_its_command(words, capsys):
    _usage, _summary, examples, *_ = help_text(capsys, *words, "--help").split("\n\n")
    assert examples.startswith("examples:\n") and " ".join(["gputop", *words]) in examples


def test_the_main_help_is_short_and_help_all_has_the_rest(capsys):
    short, full = help_text(capsys, "--help"), help_text(capsys, "--help-all")
    assert len(short.splitlines()) <= 40 + len(COMMANDS)
    for flag in "--tenant", "--query-gpu", "--ascii":
        assert flag in full and flag not in short


def test_no_private_name_of_argparse_is_used():
    private = re.compile(r"\._(actions|option_string_actions|add_action|group_actions|action_groups)\b|argparse\._")
    assert [path.name for path in (ROOT / "gputop").rglob("*.py") if private.search(path.read_text())] == []
