"""How activities are cut into steps, on a clock that the test moves."""

import importlib

import pytest

from gputop.pytorch.api import load_watcher

load_watcher()
stepping = importlib.import_module("gputop_probe.steps")
Batch = importlib.import_module("gputop_probe.batches").Batch
TRAINING, HELD_OUT = (stepping.Loader(iterator, 8, iterator, False, False) for iterator in (1, 2))


class Job:
    def __init__(self):
        self.steps, self.now = stepping.Steps(), 100.0
        self.steps.has_optimizer = True

    def spend(self, seconds):
        self.now += seconds
        return self.now - seconds, self.now

    def fetch(self, loader=TRAINING, seconds=0.03):
        self.steps.record_fetch(*self.spend(seconds), 0.0, loader, None)

    def exhaust(self):
        self.steps.record_loader_end(*self.spend(0), 0.0)

    def forward(self, model="net", gradients=True, training=True, size=8):
        call = stepping.CallKind(model, gradients, training, False, False)
        self.steps.record_forward(*self.spend(0.01), call, Batch(size, (size, 4), 4 * size, False))

    def learn(self, optimizer=1):
        self.steps.record_backward(*self.spend(0.02))
        self.steps.record_optimizer_step(*self.spend(0.005), optimizer)

    def train(self, steps, loader=TRAINING):
        """Each step takes 70 ms."""
        for _ in range(steps):
            self.fetch(loader) if loader else self.spend(0.03)
            self.forward()
            self.learn()
            self.spend(0.005)

    def mean(self, name="timed_s"):
        return pytest.approx(self.steps.totals.sums[name] / self.steps.totals.timed_steps)


def test_warm_up_is_counted_but_not_timed():
    job = Job()
    job.train(1)
    job.spend(30)
    job.train(19)
    assert (job.steps.count, job.steps.totals.timed_steps, job.steps.totals.sums["paused_s"]) == (20, 18, 0)
    parts = ("timed_s", "data_wait_s", "forward_s", "backward_s", "optimizer_s")
    assert [job.mean(part) for part in parts] == [0.07, 0.03, 0.01, 0.02, 0.005]


@pytest.mark.parametrize("loaders", [(TRAINING, HELD_OUT), (None, None), (None, HELD_OUT)])
@pytest.mark.parametrize(
    "call",
    [
        {"gradients": False, "training": False},
        {"gradients": False},  # eval() was forgotten
        {"training": False},  # no_grad() was
        {"model": "average", "gradients": False, "training": False},
    ],
)
def test_evaluation_is_a_pause_and_changes_nothing_else(loaders, call):
    job = Job()
    for _ in range(3):
        for _ in range(10):
            job.fetch(loaders[1], 0.09) if loaders[1] else job.spend(0.09)
            job.forward(size=64, **call)
        if loaders[1]:
            job.exhaust()
        job.train(5, loaders[0])
    assert job.steps.count == 15 and job.mean() == 0.07 and job.mean("samples") == 8
    assert job.steps.totals.sums["paused_s"] == pytest.approx(2)
    assert job.steps.totals.loader == loaders[0]


def test_a_job_that_stays_in_eval_mode_after_evaluating_still_trains():
    job = Job()
    job.train(5)
    job.forward(gradients=False, training=False)
    for _ in range(5):
        job.fetch()
        job.forward(training=False)
        job.learn()
        job.spend(0.005)
    assert job.steps.count == 10 and job.mean() == 0.07


def test_restarting_the_loader_is_data_wait():
    job = Job()
    job.train(6)
    job.exhaust()
    job.fetch(None, 3)
    job.train(6)
    assert (job.mean(), job.mean("data_wait_s")) == (0.37, 0.33)


@pytest.mark.parametrize(
    ("gap_s", "saved", "on_gpu", "paused_s"),
    [(0.2, False, False, 0), (0.2, True, False, 0.2), (5, False, False, 5), (5, False, True, 0), (5, True, True, 5)],
)
def test_a_gap_is_a_pause_if_the_job_saved_or_nothing_else_explains_it(gap_s, saved, on_gpu, paused_s):
    job = Job()
    job.steps.min_pause_s = stepping.PAUSE_ON_GPU_S if on_gpu else stepping.PAUSE_S
    job.train(6)
    job.spend(gap_s)
    job.steps.saved_checkpoint = saved
    job.train(6)
    assert job.steps.totals.sums["paused_s"] == pytest.approx(paused_s)
    assert job.mean() == 0.07 + (gap_s - paused_s) / 10


def test_a_new_optimizer_takes_over_the_count():
    job = Job()
    for optimizer in [1] * 5 + [2] * 5:
        job.forward()
        job.learn(optimizer)
    assert job.steps.count == 9  # its first step might have been part of a round


def test_inference_goes_on_being_counted_after_its_loader_has_run_out():
    job = Job()
    job.steps.has_optimizer = False
    for _ in range(4):
        job.fetch()
        job.forward(gradients=False)
    job.exhaust()
    for _ in range(20):
        job.forward(gradients=False)
    job.steps.finish()
    assert job.steps.count == 23  # two calls were taken for one pass


def test_a_loaders_start_and_first_batch_are_the_epochs_share_of_the_wait():
    job = Job()
    job.train(4)
    job.exhaust()
    job.fetch(None, seconds=0.5)
    job.train(4)
    assert (job.steps.totals.sums["epoch_wait_s"], job.steps.totals.sums["data_wait_s"]) == pytest.approx(
        (0.53, 0.5 + 6 * 0.03)
    )


def test_validation_with_gradients_in_training_mode_is_a_pause_all_the_same():
    job = Job()
    for _ in range(2):
        job.train(5)
        job.exhaust()
        job.fetch(None, seconds=0)
        for _ in range(40):
            job.fetch(HELD_OUT)
            job.forward(size=64)
        job.exhaust()
        job.fetch(None, seconds=0)
    job.train(1)
    assert (job.mean(), job.mean("samples"), job.steps.totals.loader) == (0.07, 8, TRAINING)
    assert {batch.size for batch in job.steps.totals.batches} == {8}
    assert job.steps.totals.sums["paused_s"] == pytest.approx(2 * 40 * 0.04)


def test_an_optimizer_that_is_called_once_for_each_group_of_weights_takes_one_step():
    job = Job()
    for _ in range(10):
        job.train(1)
        job.steps.record_optimizer_step(*job.spend(0.01), 1)
    assert (job.steps.count, job.mean(), job.mean("optimizer_s")) == (10, 0.08, 0.015)


def test_optimizer_calls_are_steps_where_no_pass_is_ever_seen():
    job = Job()
    for _ in range(10):
        job.steps.record_optimizer_step(*job.spend(0.01), 1)
    assert job.steps.count == 10


@pytest.mark.parametrize(
    ("models", "counts"),
    [
        ("AAAAA BBBB", [5, 4]),
        ("AAAAA BBBB AAA", [5, 4, 3]),  # a notebook goes back to its first model
        ("AAAAA BBBB AAAAA BBBB", [18]),  # a policy and its value function take turns
        ("ABCDEFGHIJ", [10]),  # each step makes a new module
    ],
)
def test_models_that_follow_one_another_are_apart_and_those_that_take_turns_are_one(models, counts):
    job = Job()
    for model in models.replace(" ", ""):
        job.forward(model)
        job.learn()
    assert [totals.count for totals in (*job.steps.models.earlier, job.steps.totals)] == counts


def test_a_sweep_keeps_its_last_models_with_their_numbers():
    job = Job()
    for model in range(30):
        for _ in range(4):
            job.forward(model)
            job.learn(optimizer=model)
    assert [(totals.number, totals.count) for totals in job.steps.models.earlier] == [(n, 4) for n in range(14, 30)]
