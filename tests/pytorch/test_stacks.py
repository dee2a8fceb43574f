"""The probe samples its own process and a DataLoader's worker, and counts padding."""

import json
import sys
from importlib.util import find_spec

import pytest

from tests.support import run

JOB = """import time, torch
class Data(torch.utils.data.Dataset):
    def __len__(self): return 40
    def __getitem__(self, index):
        time.sleep(0.1)
        return {"x": torch.ones(10), "attention_mask": torch.arange(10) < 2 + index % 2}
model = torch.nn.Linear(10, 1)
for batch in torch.utils.data.DataLoader(Data(), 2, num_workers=1):
    model(batch["x"]).sum().backward()
for _ in range(20):
    model(batch["x"]).sum().backward()
    time.sleep(0.2)
"""


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_a_job_under_run_gets_its_lines_and_its_padding(tmp_path):
    (tmp_path / "train.py").write_text(JOB)
    summary = run("run", "--output", "job.json", "--", sys.executable, "train.py").stderr
    document = json.loads((tmp_path / "job.json").read_text())
    profile = document["jobs"][0]["profile"]
    assert {(8, "DataLoader"), (12, None)} <= {(line["line"], line["call"]) for line in profile["lines"]}
    assert (profile["worker_lines"][0]["line"], profile["worker_lines"][0]["function"]) == (5, "__getitem__")
    assert "train.py:12" in summary
    assert [item["title"] for item in document["advice"] if item["rule"] == "padding"] == [
        "Pad each batch only to its longest sequence: 75% of the tokens are padding"
    ]
