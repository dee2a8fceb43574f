"""`report`, `export`, `verify` and `whatif` on snapshots of simulated probed jobs."""

import csv
import io
import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from gputop.cli.main import main
from gputop.collectors.files import open_recording
from gputop.recording.anonymize import Anonymizer
from gputop.samples import EarlierModel, Origin
from scripts.simulate import A100, Work, level, simulate
from tests.commands.report.pages import HOSTILE, Parsed, snapshot, written
from tests.support import probed

JOB = Work("python train.py --batch-size 8 --precision fp32", level(98), level(13000))
STEP = {"data_wait_s": 0.025, "forward_s": 0.02, "backward_s": 0.04, "optimizer_s": 0.01, "tokens": 4096}


def recorded(gpus=(0,), seconds=20, step=STEP, **options):
    """Steps of 100 ms and 32 samples."""
    samples = simulate(
        A100, len(gpus), [JOB._replace(gpus=gpus, launcher="torchrun" if len(gpus) > 1 else None)], seconds
    )
    return snapshot("run.jsonl.gz", probed(samples, each_rank=lambda _: step, **options), Origin(simulated=True))


def after(page, text, count=1):
    at = page.texts.index(text) + 1
    return page.texts[at : at + count]


def test_the_page_has_the_speed_mfu_cost_and_ranks_of_a_job():
    file = recorded((0, 1), precision="bf16", flops_per_step=0.1 * 156e12)  # half of an A100's 312 TFLOPS
    page = Parsed(written(file, "--price", "3.6"))
    assert after(page, "Throughput") == ["81.9k"] and after(page, "MFU") == ["~50%"]
    assert after(page, "A million tokens") == ["$0.0244"]  # $0.002 a second
    assert after(page, "Backward", 2) == ["40%", "40.0 ms"] and after(page, "Precision") == ["bf16"]
    assert after(page, "rank 1", 3)[1:] == ["100 ms", "25%"]
    labels = [each["aria-label"] for each in page.of_class("plot")]
    assert labels[:2] == ["Throughput: mean 81.9k", "Data wait: mean 25%"] and "GPU 0" in labels[2]


@pytest.mark.parametrize(("wait_s", "verdict"), [(0, "No fault was found"), (0.05, "for its data loader")])
@pytest.mark.parametrize("output", ["page.html", "page.md"])
def test_the_page_of_a_job_on_no_gpu_has_no_parts_on_gpus(output, wait_s, verdict):
    text = Parsed(written(recorded(on_cpu=True, step={"data_wait_s": wait_s}), output=output)).text.rpartition("}")[2]
    assert verdict in text and "320" in text and "samples a second" in text
    assert "GPU" not in text and "Goodput" not in text


def test_an_earlier_model_and_the_reason_for_unknown_flops_are_on_the_page_and_a_reason_is_not_anonymous():
    earlier = EarlierModel(1, 100, 98, 2.94, batch_size=8, flops_unknown_reason="SecretNet has its own kernel")
    file = recorded(model_number=2, earlier_models=(earlier,), flops_unknown_reason="it replays CUDA graphs")
    page = Parsed(written(file))
    assert after(page, "FLOPs") == ["unknown: it replays CUDA graphs"]
    assert after(page, "Earlier model 1")[0].startswith("100 steps of 30.0 ms")
    *_, last = open_recording(Path(file)).samples()
    [anonymous] = Anonymizer().anonymous(last).probes[0].facts.earlier_models
    assert anonymous == earlier._replace(flops_unknown_reason=None)


def test_the_json_has_throughput_over_time(capsys):
    assert main(["report", recorded(on_cpu=True), "--json"]) == 0
    (job,) = json.loads(capsys.readouterr().out)["runs"][0]["throughput"]
    assert {(each["tokens_per_s"], each["data_wait_pct"]) for each in job["strides"]} == {(40960, 25)}
    assert job["strides"][-1]["until_s"] == pytest.approx(20, abs=1)


@pytest.mark.parametrize("text", HOSTILE)
def test_what_a_probe_says_stays_text(text):
    facts = dict.fromkeys(("torch", "device", "workload", "precision", "optimizer", "fault"), text)
    plain = Parsed(written(recorded(seconds=4, **dict.fromkeys(facts, "word"))))
    file = snapshot("hostile.jsonl.gz", probed(simulate(A100, 1, [JOB], 4), each_rank=lambda _: STEP, **facts))
    page, markdown = Parsed(written(file)), MarkdownIt("gfm-like").render(written(file, output="page.md"))
    assert {tag for tag, _ in page.tags} <= {tag for tag, _ in plain.tags} and after(page, "PyTorch")[0][0] == text[0]
    assert not {"script", "img", "a", "link", "em", "s"} & {tag for tag, _ in Parsed(markdown).tags}


@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_csv_has_step_time_and_throughput(on_cpu, capsys):
    assert main(["verify", file := recorded(on_cpu=on_cpu)]) == 0
    capsys.readouterr()
    assert main(["export", file]) == 0
    first, *_, last = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [last[name] for name in ("step_time [ms]", "data_wait [%]", "samples [1/s]")] == ["100", "25", "320"]
    assert (last["index"], last["commands"], first["step_time [ms]"]) == ("" if on_cpu else "0", JOB.command, "")


def test_whatif_takes_batch_and_precision_from_the_probe(capsys):
    assert main(["whatif", recorded(seconds=60, precision="bf16"), "--to", "h100-sxm5-80gb"]) == 0
    printed = capsys.readouterr().out
    assert "batch 32" in printed and "bf16" in printed and "fp32" not in printed


def test_whatif_refuses_a_job_on_no_gpu_and_gives_its_flags(capsys):
    assert main(["whatif", recorded(on_cpu=True, precision="bf16"), "--to", "h100-sxm5-80gb"]) != 0
    assert "ran on no GPU" in (error := capsys.readouterr().err) and "--batch 32 --precision bf16" in error
