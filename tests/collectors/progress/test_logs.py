"""The steps, totals, rates and losses that are read from text and event files of each kind."""

import os
import struct
from pathlib import Path

import pytest

from gputop.collectors.jobs.progress.log import Log
from gputop.collectors.jobs.progress.outputs import LogFile
from gputop.collectors.jobs.progress.program import Program

START_S = 1_800_000_000
TRAINER = {"is_trainer": True}


class Job:
    """A log file that a test writes to at made-up times, and that is read after each write."""

    def __init__(self, text="", name="train.log", is_own=True, written_s=0, **program):
        self.path = Path(name)
        self._append(text, written_s)
        self.log = Log(LogFile(self.path.open("rb"), name, is_own), Program(START_S - 100, **program))
        self.log.read(START_S + 1)

    def _append(self, text, at_s):
        with self.path.open("ab") as file:
            file.write(text if isinstance(text, bytes) else text.encode())
        os.utime(self.path, (START_S + at_s, START_S + at_s))

    def write(self, text, at_s):
        self._append(text, at_s)
        self.log.read(START_S + at_s + 0.7)

    @property
    def place(self):
        counter = self.log.counter
        return counter and (counter.step, counter.total_steps)

    @property
    def rate(self):
        rate = self.log.counter.meter.rate()
        return rate and rate.steps_per_s


def bar(step, total, label="", rate=" 4.00it/s", postfix=""):
    return f"\r{label}{100 * step // total:3}%|██▌       | {step}/{total} [00:10<00:12, {rate}{postfix}]"


def lines(template, steps):
    return "".join(template.format(step) + "\n" for step in steps)


@pytest.mark.parametrize(
    ("text", "program", "place", "rate"),
    [
        (bar(45, 100), TRAINER, (45, 100), 4),
        (bar(45, 100, rate=" 2.50s/it"), TRAINER, (45, 100), 0.4),
        (bar(45, 100), {}, (45, None), 4),
        (bar(45, 100), {"has_one_bar": True}, (45, 100), 4),
        (bar(45, 100, "Steps: ", postfix=", loss=0.1"), {}, (45, 100), 4),
        (bar(45, 100, "Epoch 3/10: ", "4.00batch/s"), {}, (245, 1000), 4),
        (bar(45, 100, "Epoch 3: ", postfix=", v_num=0, val_loss=1"), {}, (345, None), 4),
        (bar(45, 100, "Epoch 3: ", postfix=", v_num=0"), {"epochs": 5}, (345, 500), 4),
        (bar(45, 100, "Epoch 3: ", postfix=", v_num=0"), {"epochs": 5, "max_steps": 400}, (345, None), 4),
        (bar(3, 10, "Epoch: ") + "\n" + bar(45, 100) + "\x1b[A", {}, (345, 1000), 4),
        (bar(45, 100, "2|145|Loss: 0.93: "), {}, (145, None), 4),
        ("\r45it [00:10,  4.00it/s]", {}, (45, None), 4),
        ("\rtrain:  24%|██ | 1.20k/5.00k [00:10<00:12, 1.50kit/s]", {}, (1200, None), 1500),
        ("Epoch 2/9 ━━━╺━━━━ 12/60 0:00:02 • 0:00:10 5.00it/s v_num: 0\n   0.003\n", {}, (132, 600), 5),
        ("Epoch 3/10\n\b\b\r\x1b[1m12/60\x1b[0m ━━━━ \x1b[1m9s\x1b[0m 200ms/step - loss: 0.3", {}, (132, 600), 5),
        ("Epoch 3/10\n\r12/60 [==>.....] - ETA: 9s - loss: 0.3", {}, (132, 600), None),
        ("\r\x1b[K   3/10   2.1G   1.2   0.9   31   640: 20% ━━──── 12/60 5.0it/s 2.4s<9.8s", {}, (132, 600), 5),
        (bar(12, 60, "   3/10   2.1G   1.2   31   640: "), {}, (132, 600), 4),
        (" iteration  120/  5000 | elapsed time per iteration (ms): 500.0 | lm loss: 2.1E+00 |\n", {}, (120, 5000), 2),
        ("Train: 3 [  50/100 ( 51%)]  Loss: 4.2 (4.3)  Time: 0.250s,  512.00/s\n", {"epochs": 9}, (350, 900), 4),
        ("Epoch: [3][ 20/100]\tTime  0.500 ( 0.510)\tLoss 6.9e+00 (7.0e+00)\n", {}, (320, None), 2),
        ("Train Epoch: 2 [640/60000 (1%)]\tLoss: 0.3\n", {"epochs": 2}, (60640, 120000), None),
        ("step 0: train loss 4.1, val loss 4.1\niter 120: loss 2.41, time 250.00ms, mfu 1%\n", {}, (120, None), 4),
        ("| epoch   2 |   200/ 2983 batches | ms/batch 50.00 | loss  5.5\n", {"epochs": 2}, (3183, 5966), 20),
        ("[1/25][50/100] Loss_D: 0.3 loss: 1\n", {}, (50, 2500), None),
        ("Epoch [3/10], Step [500/600], Loss: 0.21\n", {}, (1700, 6000), None),
        ("step 1,200/5,000 | loss 2.1 | dt: 500ms\n", {}, (1200, 5000), 2),
        ("Iter 120 of 5000, loss=2.1\r\n", {}, (120, 5000), None),
        ("batch 12/50 loss 2.1\n", {}, (12, None), None),
        (lines('{{"step": {}, "loss": 2.1}}', (10, 20)), {}, (20, None), None),
        (lines("[2027-01-01 10:00:{0},500][INFO] - step={0} loss=2.1", (10, 20)), {}, (20, None), 1),
    ],
)
def test_each_format_gives_its_step_its_whole_total_and_its_printed_rate(text, program, place, rate):
    job = Job(text, **program)
    assert (job.place, job.rate) == (place, pytest.approx(rate))


@pytest.mark.parametrize(
    "text",
    [
        bar(1, 4, "Loading checkpoint shards: "),
        bar(10, 40, "Map: ", "900 examples/s"),
        bar(10, 40, "Tokenizing train dataset: "),
        bar(10, 40, "Validation DataLoader 0: "),
        bar(10, 40, "Eval epoch 3: ", postfix=", loss=0.2"),
        bar(10, 40, rate="9.1MB/s"),
        "Test: [ 10/196]\tTime 0.1 (0.1)\tLoss 1.2 (1.3)\n",
        lines("eval step {}/50 loss 0.3", range(9)),
        lines("Saving the training state at step {}", range(0, 900, 100)),
        lines("Step {}/4: preparing", range(1, 5)),
        "training with max_steps=5000, warmup steps 100, batch 32, step_size=30\n",
        "step 12",
        "Epoch [999999999999/999999999999], Step [5/999999999999], Loss: 1\n",
        "\0\xff" * 50_000,
    ],
)
def test_other_work_is_not_training(text):
    assert Job(text, **TRAINER).place is None


def test_the_rate_is_measured_across_epochs_and_not_taken_from_the_bar():
    job = Job()
    for second in range(2, 32, 2):  # 5 steps a second
        steps = range(5 * second - 9, 5 * second + 1)
        job.write("".join(bar((step - 1) % 40 + 1, 40) for step in steps), second)
    assert (job.place, job.rate) == ((150, None), pytest.approx(5))


def test_the_rate_is_right_when_only_some_redraws_of_a_bar_are_parsed():
    job = Job()
    for second in range(10, 70, 10):  # 10 steps a second, in epochs of 130
        steps = range(10 * second - 100, 10 * second)
        job.write("".join(bar(step % 130 + 1, 130, f"Epoch {step // 130}: ") for step in steps), second)
    assert (job.place, job.rate) == ((600, None), pytest.approx(10))


def test_a_bar_that_is_emptied_before_it_gets_its_new_label_is_still_measured():
    job = Job(bar(10, 10, "Epoch 0: "))
    for epoch in range(1, 5):
        old, new = f"Epoch {epoch - 1}: ", f"Epoch {epoch}: "
        job.write(bar(0, 10, old) + "".join(bar(step, 10, new) for step in range(11)), 5 * epoch)
    assert (job.place, job.rate) == ((50, None), pytest.approx(2))


def test_buffered_output_gives_the_rate_between_its_bursts_and_none_before():
    job = Job(lines("step {}/9000 loss 2.1", range(1, 301)) + "step 30")
    assert (job.place, job.rate, job.log.counter.usual_gap_s) == ((300, 9000), None, None)
    job.write("1/9000 loss 2.1\n" + lines("step {}/9000 loss 2.1", range(302, 601)), 150)
    assert (job.place, job.rate) == ((600, 9000), pytest.approx(2))


def test_a_warning_just_before_a_burst_does_not_pass_for_the_time_of_a_step():
    job = Job(lines("step {}/9000 loss 2.1", range(1, 301)) + "UserWarning: slow\n")
    job.write(lines("step {}/9000 loss 2.1", range(301, 601)), 5)
    assert (job.rate, job.log.counter.usual_gap_s) == (None, None)


def test_trainers_evaluation_bar_is_not_its_progress():
    job = Job(bar(40, 100), **TRAINER)
    job.write("\n" + bar(300, 500) + "\x1b[A", 2)
    assert job.place == (40, 100)


def test_a_finished_bar_of_an_earlier_stage_gives_way():
    assert Job(bar(9000, 9000) + "\n" + bar(5, 100), **TRAINER).place == (5, 100)


def test_ranks_that_print_the_same_steps_do_not_add_to_them():
    job = Job(has_several_ranks=True)
    job.write("".join(bar(step, 10) for step in (8, 9, 8, 10, 9, 1, 10, 2, 1, 2)), 2)
    assert job.place == (12, None)


def test_a_step_beside_an_epoch_has_no_total_until_it_is_clear_what_it_counts():
    job = Job(lines("epoch 2/10 step {}/1000 loss 1", (180, 190)))
    assert job.place[1] is None
    job.write("epoch 3/10 step 200/1000 loss 1\n", 2)
    assert job.place == (200, 1000)


@pytest.mark.parametrize(("after", "written_s"), [("Loading the model\n", 0), ("", -500)])
def test_an_earlier_runs_lines_in_an_appended_log_are_not_progress(after, written_s):
    job = Job(lines("step {}/5000 loss nan", range(4990, 5001)) + after, is_own=False, written_s=written_s)
    assert (job.place, job.log.nan_since_step) == (None, None)
    job.write(lines("step {}/5000 loss 2.1", (1, 2)), 2)
    assert job.place == (2, 5000)


def test_an_earlier_run_that_finished_is_not_an_epoch_of_this_one():
    assert Job(lines("step {}/500 loss 2.1", (490, 500, 10, 20)), is_own=False, has_no_epochs=True).place == (20, 500)


def test_a_log_that_is_emptied_is_read_from_its_start():
    job = Job(lines("step {}/500 loss 2.1", range(100)))
    job.path.write_text("")
    job.write("step 100/500 loss 2.1\n", 2)
    assert job.place == (100, 500)


def test_keras_epoch_is_found_before_the_tail_of_a_long_log():
    redraws = "".join(f"\r{step}/9000 ━━━━━━━━━━ 9s 200ms/step - loss: 0.3" for step in range(1, 2001))
    assert Job("Epoch 2/3\n" + redraws).place == (11_000, 27_000)


@pytest.mark.parametrize(
    ("template", "is_nan"),
    [
        ("step {} loss nan", True),
        ("step {} | train/loss: inf", True),
        ("step {}/99\nloss = NaN", True),
        ("{{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.{}'}}", True),
        ("{{'loss': 2.1, 'grad_norm': nan, 'epoch': 0.{}}}", False),
        ("step {} best_loss=inf val_loss=nan loss=2.1", False),
        ("step {} loss information: nanoGPT", False),
        ("step {} | loss scale: inf | number of nan iterations: 0", False),
    ],
)
def test_only_the_training_loss_counts_as_nan(template, is_nan):
    assert (Job(lines(template, range(1, 6))).log.nan_since_step is not None) == is_nan


def test_one_overflow_is_not_a_nan_loss_however_often_its_bar_is_drawn():
    job = Job(bar(5, 99, postfix=", loss=inf") * 5)
    assert job.log.nan_since_step is None


def test_tensorboard_events_give_their_own_times():
    def event(tag, step):
        value = b"\x0a%c%s\x15%s" % (len(tag), tag, struct.pack("<f", 2.5))
        summary = b"\x0a%c%s" % (len(value), value)
        data = b"\x09%s\x10%c\x2a%c%s" % (struct.pack("<d", START_S - 50 + step / 2), step, len(summary), summary)
        return struct.pack("<Q", len(data)) + b"CRC." + data + b"CRC."

    data = b"".join(event(b"Loss/train", step) + event(b"Loss/val", step // 50 + 1) for step in range(1, 101))
    job = Job(data[7:], "events.out.tfevents.1.host.1.0")
    assert (job.place, job.rate) == ((100, None), pytest.approx(2))


def test_wandb_history_gives_the_trainers_step_and_not_the_count_of_calls():
    def record(call):
        values = {"_step": call, "train/global_step": 10 * call, "_timestamp": START_S - 50 + 5.0 * call}
        pairs = [(key.encode(), str(value).encode()) for key, value in values.items()]
        items = [b"\x12%c%s\x82\x01%c%s" % (len(key), key, len(text), text) for key, text in pairs]
        return b"".join(b"\x0a%c%s" % (len(item), item) for item in items) + b"\x12\x02\x08%c" % call

    job = Job(b"".join(map(record, range(1, 10))), "run-a.wandb")
    assert (job.place, job.rate) == ((90, None), pytest.approx(2))
