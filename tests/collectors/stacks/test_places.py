"""Stacks are reduced to the user's line. The frames are as torch, transformers and Lightning have them."""

import os

import pytest

from gputop.collectors.jobs.stacks.places import Frame, PlaceFinder
from gputop.collectors.jobs.stacks.trace import Trace, records_of
from gputop.samples.stacks import JobStacks

MAIN = "/home/a/train.py:9:<module>"
MODULE_CALL = "torch/nn/modules/module.py:1:_wrapped_call_impl"
NEXT = "torch/utils/data/dataloader.py:1:__next__"
FETCH = "torch/utils/data/_utils/fetch.py:1:fetch"
WORKER = f"{MAIN} torch/utils/data/dataloader.py:1:__iter__ torch/utils/data/_utils/worker.py:1:_worker_loop"
TRAINER = "transformers/trainer.py:1:train transformers/trainer.py:2:_maybe_log_save_evaluate"
LIGHTNING = "lightning/pytorch/trainer/trainer.py:1:fit torch/optim/adam.py:1:step lightning/pytorch/call.py:1:closure"
AXOLOTL = "/venv/bin/axolotl:8:<module> axolotl/train.py:20:train transformers/trainer.py:1:train"


def stack_of(text):
    """Return the stack of frames that are written as path:line:function. A relative path is an installed library's."""
    frames = (word.split(":") for word in text.split())
    library = "/venv/lib/python3.11/site-packages"
    return tuple(Frame(os.path.join(library, path), int(line), function) for path, line, function in frames)


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        (f"{MAIN} /home/a/log.py:4:log /usr/lib/python3.11/json/__init__.py:1:dumps", "log.py:4 log host json.dumps"),
        (f"{MAIN} /home/a/m.py:4:auc /home/a/m.py:5:<genexpr>", "m.py:5 auc host None"),
        (
            f"{MAIN} /x/gputop_probe/hooks.py:1:timed torch/serialization.py:1:save",
            "train.py:9 <module> saving torch.save",
        ),
        (f"{MAIN} {MODULE_CALL} /home/a/net.py:7:forward /home/a/net.py:2:rotate", "net.py:2 rotate model None"),
        (f"{MAIN} {MODULE_CALL} torch/utils/checkpoint.py:1:checkpoint", "train.py:9 <module> model forward"),
        (
            f"{MAIN} torch/distributions/categorical.py:1:__init__",
            "train.py:9 <module> model torch.categorical.__init__",
        ),
        (f"{MAIN} torch/distributed/distributed_c10d.py:1:all_reduce", "train.py:9 <module> collective all_reduce"),
        (f"{MAIN} {NEXT} torch/utils/data/dataloader.py:1:_get_data", "train.py:9 <module> loader-wait DataLoader"),
        (f"{MAIN} {NEXT} {FETCH} /home/a/d.py:3:__getitem__ {MODULE_CALL}", "d.py:3 __getitem__ loading forward"),
        (
            f"{WORKER} {FETCH} torchvision/folder.py:5:load PIL/Image.py:1:open",
            "torchvision/folder.py:5 load loading PIL.open",
        ),
        (WORKER, "torch/utils/data/_utils/worker.py:1 _worker_loop framework None"),
        (f"{MAIN} {TRAINER}", "train.py:9 <module> framework transformers._maybe_log_save_evaluate"),
        (
            f"{MAIN} /home/a/transformers/src/transformers/trainer.py:1:train",
            "train.py:9 <module> framework transformers.train",
        ),
        (f"{MAIN} {LIGHTNING} /home/a/train.py:5:training_step", "train.py:5 training_step host None"),
        (f"{AXOLOTL} axolotl/callbacks.py:52:log_samples", "axolotl/callbacks.py:52 log_samples host None"),
        (f"{AXOLOTL} {MODULE_CALL}", "axolotl/train.py:20 train model forward"),
        ("ipykernel/kernelapp.py:1:start /tmp/ipykernel_7/123.py:3:<module>", "notebook cell:3 <module> host None"),
        (
            "ipykernel_launcher.py:1:<module> ipykernel/kernelapp.py:1:start",
            "ipykernel_launcher.py:1 <module> framework ipykernel.start",
        ),
    ],
)
def test_a_stack_is_named_by_its_innermost_frame_in_the_users_code(stack, expected):
    place = PlaceFinder(os.getpid()).place_of(stack_of(stack))
    assert f"{place.address} {place.function} {place.activity} {place.call}" == expected


def test_the_text_of_a_line_shows_the_calls_that_have_no_frame(tmp_path):
    activities = {
        "total += loss.item()": "sync",
        "p -= 0.1 * p.grad": "tensor",
        "time.sleep(1); x = torch.randn(3)": "host",
        "x = np.dot(a, b)  # no .item() here": "host",
    }
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").write_text("\n".join(activities))
    places = [PlaceFinder(os.getpid()).place_of(stack_of(f"{tmp_path}/src/a.py:{line}:main")) for line in (1, 2, 3, 4)]
    assert [place.activity for place in places] == list(activities.values())
    assert places[0].label == "src/a.py:1 (main, .item())"


def test_a_trace_with_more_places_than_a_snapshot_allows_is_split():
    trace = Trace(100, 200, [(stack_of(f"/a.py:{line}:main"), 10) for line in range(100)])
    parts = records_of(trace, PlaceFinder(os.getpid()), JobStacks("job"))
    assert [(start_s, len(part.places), part.samples) for start_s, part in parts] == [(100, 64, 128), (100.64, 36, 72)]
