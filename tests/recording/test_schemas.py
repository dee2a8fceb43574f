import copy
import gzip
import json
from functools import cache
from itertools import islice
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from gputop.cli.main import main
from scripts.make_schemas import FOLDER, SCHEMAS
from tests.support import ROOT, report, rig

RELEASED = ROOT / "tests/recording/released/v1-simulated.jsonl.gz"


def closed(schema):
    """The published schemas allow for later fields. Today's output must have none that they do not describe."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    shut = {"additionalProperties": False} if "properties" in schema else {}
    shut |= {"maxItems": len(schema["prefixItems"])} if "prefixItems" in schema else {}
    return {key: closed(value) for key, value in schema.items()} | shut


@cache
def published(name):
    return json.loads((FOLDER / f"{name}.schema.json").read_text())


def validate(name, value):
    Draft202012Validator(closed(published(name))).validate(value)


def lines_of(path):
    return [json.loads(line) for line in gzip.decompress(Path(path).read_bytes()).splitlines()]


def advice_on(capsys, *arguments):
    assert main(["advise", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_published_schemas_are_those_of_the_records(name):
    Draft202012Validator.check_schema(published(name))
    assert published(name) == SCHEMAS[name](), "run python -m scripts.make_schemas"


@pytest.mark.parametrize("demo", ["fp32", "leak"])
def test_a_demo_and_its_report_are_valid(demo, capsys):
    found = advice_on(capsys, "--demo", demo, "--export", "copy.gz")
    validate("report", found)
    assert found["advice"] and found["marks"] and found["log_format"] is None
    for line in (lines := lines_of("copy.gz"))[:12] + lines[-2:]:
        validate("snapshot", line)


@pytest.mark.parametrize("scenario", ["a100-mig", "gpu-lost"])
def test_a_live_session_and_its_report_are_valid(scenario):
    validate("report", report("--export", "live.gz", under=rig(scenario, at=100)))
    for line in lines_of("live.gz"):
        validate("snapshot", line)


def test_the_report_on_a_bare_log_is_valid_and_claims_no_provenance(capsys):
    Path("log.csv").write_text("utilization.gpu [%]\n" + "97 %\n" * 40)
    found = advice_on(capsys, "log.csv")
    validate("report", found)
    assert found["log_format"] and not any(found["provenance"].values())


def test_wrong_output_is_not_valid_and_a_later_field_is(capsys):
    header, full, *_, trailer = lines_of(RELEASED)
    found = advice_on(capsys, RELEASED)
    for name, right, path, wrong in [
        ("snapshot", header, ["schema"], "gputop.snapshot/2"),
        ("snapshot", header, ["columns", "readings", 0], "power_w"),
        ("snapshot", full, ["readings", 0, 0], 101),
        ("snapshot", full, ["devices", 0], {"name": "no index"}),
        ("snapshot", full, ["status", 0], "fine"),
        ("snapshot", trailer, ["sha256"], "abc"),
        ("report", found, ["gpus", 0, "now", "power_w"], "N/A"),
        ("report", found, ["gpus", 0, "summary"], {}),
        ("report", found, ["advice", 0, "severity"], "bad"),
        ("report", found, ["marks", 0, "kind"], "other"),
        ("report", found, ["simulated"], None),
    ]:
        validator, holder = Draft202012Validator(published(name)), (changed := copy.deepcopy(right))
        assert validator.is_valid(right | {"later": 1})
        for key in islice(path, len(path) - 1):
            holder = holder[key]
        holder[path[-1]] = wrong
        assert not validator.is_valid(changed), path
