"""The list of rules, and the forms of a title."""

from importlib import import_module

import pytest

from gputop.advisor.advice import Advice
from gputop.rule_list import RULE_IDS, RULES


@pytest.mark.parametrize("rule_id", RULE_IDS)
def test_a_rule_has_a_file_and_a_function_named_after_its_id(rule_id):
    name = rule_id.replace("-", "_")
    module = import_module(f"gputop.advisor.rules.{name}")
    assert callable(getattr(module, name)) and rule_id == module.RULE
    assert len(RULES[rule_id].topic) <= 11


def test_a_rule_silences_only_rules_that_run_after_it():
    for position, rule in enumerate(RULES.values()):
        assert set(rule.silences) <= set(RULE_IDS[position + 1 :])


def test_a_title_names_its_gpus_once():
    hot = Advice("thermal-throttle", "warning", "GPU 2 is too hot", title_names_gpus=True)
    starved = Advice("input-starved", "warning", "The GPU waits for data", title_after_gpus="waits for data")
    leaking = Advice("memory-leak", "warning", "Memory leaks")
    titles = [advice.title_at("GPU 2") for advice in (hot, starved, leaking)]
    assert titles == ["GPU 2 is too hot", "GPU 2 waits for data", "GPU 2: Memory leaks"]
