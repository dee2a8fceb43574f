import gzip
import json
import shutil
from pathlib import Path

import pytest

from gputop import __version__
from gputop.cli.main import main
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin
from scripts.make_demos import STARVED
from scripts.simulate import H100, simulate
from tests.support import ROOT

FILE, COMMIT = Path("run.jsonl.gz"), "5e" * 20


@pytest.fixture(autouse=True)
def recorded():
    export = Export(FILE, Origin(simulated=True))
    for sample in simulate(H100, 1, [STARVED._replace(end_s=50)], 99):
        export.add(sample._replace(processes=tuple(each._replace(git_commit=COMMIT) for each in sample.processes)))
    export.close()


def verified(capsys, *files):
    return main(["verify", "--json", *map(str, files)]), json.loads(capsys.readouterr().out)


def test_a_whole_snapshot_passes_and_tells_where_it_is_from(capsys):
    status, found = verified(capsys, FILE)
    (entry,) = found["files"]
    assert (status, found["ok"], entry["status"], entry["samples"]) == (0, True, "ok", 100)
    assert (entry["bytes"], entry["matches_manifest"], entry["simulated"]) == (FILE.stat().st_size, None, True)
    source = entry["provenance"]
    assert (source["gputop"], source["host"], source["driver"]) == (__version__, "demo", "580.65.06")
    assert source["cuda"] and [each["commit"] for each in source["git_commits"]] == [COMMIT]
    assert main(["advise", "--json", str(FILE)]) == 0 and json.loads(capsys.readouterr().out)["provenance"] == source
    assert main(["verify", str(FILE)]) == 0
    printed = capsys.readouterr()
    assert all(fact in printed.out for fact in (": ok", "100 simulated samples", "580.65.06", COMMIT))


def in_text(change):
    return lambda data: gzip.compress(change(gzip.decompress(data)))


@pytest.mark.parametrize(
    ("change", "status", "problem"),
    [
        (lambda data: data[:-500], "unfinished", "cut short"),
        (lambda data: data[:-1], "unfinished", "cut short"),
        (lambda data: data[:1500] + b"\0\0" + data[1502:], "damaged", "damaged at line"),
        (lambda data: data + b"trailing text", "damaged", "damaged at line 103"),
        (lambda data: data + data, "joined", "begins earlier"),
        (in_text(lambda text: text.replace(b"vision", b"visiom")), "changed", "its checksum:"),
        (in_text(lambda text: text.replace(b'"samples":100', b'"samples":99')), "changed", "its sample count:"),
        (in_text(lambda text: text.replace(b'"bytes":', b'"bytes":1')), "changed", "its size:"),
        (in_text(lambda text: text.replace(b'"sha256"', b'"sha"')), "changed", "its checksum:"),
    ],
)
def test_one_that_is_not_whole_exits_with_1_and_says_how(change, status, problem, capsys):
    FILE.write_bytes(change(FILE.read_bytes()))
    exit_status, found = verified(capsys, FILE)
    assert (exit_status, found["ok"], found["files"][0]["status"]) == (1, False, status)
    assert problem in found["files"][0]["problems"][0]


def test_a_manifest_beside_it_is_checked_too(capsys):
    for name in ("manifest.json", "leak.jsonl.gz"):
        shutil.copy(ROOT / "snapshots" / name, name)
    shutil.copy(FILE, "fp32.jsonl.gz")
    status, found = verified(capsys, "leak.jsonl.gz", "fp32.jsonl.gz", FILE)
    assert (status, [entry["matches_manifest"] for entry in found["files"]]) == (1, [True, False, None])
    Path("manifest.json").write_text('{"name": "some other program"}')
    assert verified(capsys, "fp32.jsonl.gz")[0] == 0


def test_what_is_no_snapshot_exits_with_2_and_the_others_are_still_checked(capsys):
    Path("log.csv").write_text("utilization.gpu [%]\n97 %\n")
    Path("newer").write_text('{"schema": "gputop.snapshot/2"}\n')
    status, found = verified(capsys, "log.csv", "missing", "newer", FILE)
    codes = [entry.get("error", {}).get("code") for entry in found["files"]]
    assert (status, codes) == (2, ["bad-file", "cannot-read", "newer-snapshot", None])
    status, found = verified(capsys, "newer")
    assert status == 2 and "gputop.snapshot/2" in found["error"]["message"]
