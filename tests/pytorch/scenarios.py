"""Small jobs in many styles: python scenarios.py FOLDER [NAME...]

torch is imported once, and each job runs in a fork. FOLDER gets NAME.pid, NAME.json with what it returned, and
NAME.txt with what it printed.
"""

import contextlib
import copy
import gc
import io
import json
import os
import pickle
import random
import sys
import threading
import time
import traceback
import warnings
import weakref
from pathlib import Path

import torch
import torch._dynamo
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

STEPS = 6
JOBS = {}
SEEN = []
calls = 0


def job(function):
    JOBS[function.__name__] = function
    return function


def mlp():
    """212 weights, 192 of them in products."""
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 4))


def loader(items=20, batch=5, **options):
    return DataLoader(TensorDataset(torch.randn(items, 8), torch.randint(4, (items,))), batch, **options)


def train(model, call, steps=STEPS, optimizer=None):
    optimizer, losses = optimizer or torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = call().float().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
    return losses


def simply(model, *shape):
    return train(model, lambda: model(torch.randn(shape)))


class Transformer(nn.Module):
    def __init__(self, dropout=0.0, reentrant=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 16), nn.Linear(16, 50, bias=False)
        self.layer = nn.TransformerEncoderLayer(16, 2, 64, dropout, batch_first=True)
        self.head.weight, self.reentrant = self.embedding.weight, reentrant

    def forward(self, input_ids, labels=None):
        assert (input_ids < 50).all()
        x = self.embedding(input_ids)
        return self.head(
            self.layer(x) if self.reentrant is None else checkpoint(self.layer, x, use_reentrant=self.reentrant)
        )


def ids(*shape):
    return torch.randint(50, shape)


@job
def epochs(**options):
    model, data, held_out, losses = mlp(), loader(13, shuffle=True, **options), loader(14, 7), []
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def evaluate():
        model.eval()
        with torch.no_grad():
            losses.extend(model(x).sum().item().hex() for x, _ in held_out)
        model.train()

    evaluate()
    for _ in range(3):
        for x, y in data:
            optimizer.zero_grad()
            loss = nn.CrossEntropyLoss()(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item().hex())
        scheduler.step()
        evaluate()
    return [losses, torch.rand(1).item(), random.random()]


@job
def workers():
    return epochs(num_workers=2, persistent_workers=True)


@job
def accumulation():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for index, (x, _) in enumerate(loader(90), 1):
        with torch.autocast("cpu", torch.bfloat16):
            model(x).sum().backward()
        if index % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


@job
def gan():
    maker, judge = nn.Linear(3, 8), mlp()
    makes, judges = torch.optim.SGD(maker.parameters(), 0.01), torch.optim.Adam(judge.parameters())
    for real, _ in loader(30):
        judge(real).mean().backward()
        fake = maker(torch.randn(5, 3))
        judge(fake.detach()).mean().backward()
        judges.step()
        judge(fake).mean().backward()
        makes.step()


@job
def skipped_by_scaler():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(5, 8)).float().mean() * (float("inf") if step % 2 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@job
def wrapped_optimizer():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    model = mlp()
    train(model, lambda: model(torch.randn(5, 8)), optimizer=Lookahead(torch.optim.SGD(model.parameters(), 0.1)))


@job
def closure():
    model, x = mlp().eval(), torch.randn(5, 8)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=3)

    def loss():
        optimizer.zero_grad()
        value = (model(x) - 1).square().mean()
        value.backward()
        return value

    for _ in range(STEPS):
        optimizer.step(loss)


@job
def optimizers_in_backward():
    model = mlp()
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
    for _ in range(STEPS):
        model(torch.randn(5, 8)).mean().backward()


@job
def no_optimizer():
    model = mlp()
    for _ in range(STEPS):
        model(torch.randn(5, 8)).mean().backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad


@job
def teacher():
    model, wiser = mlp(), mlp().eval().requires_grad_(False)

    def difference():
        x = torch.randn(5, 8)
        with torch.no_grad():
            target = wiser(x)
        return model(x) - target

    train(model, difference)


@job
def step_method():
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.unused = mlp(), nn.Linear(2, 2).requires_grad_(False)

        def training_step(self, x):
            return self.net(x)

    task = Task()
    train(task.net, lambda: task.training_step(torch.randn(5, 8)))


@job
def nested_inputs():
    class Net(nn.Linear):
        def forward(self, batch):
            with torch.autocast("cpu", torch.bfloat16):
                return self.inner(batch["views"][0])

    model = Net(1, 1)
    model.inner = mlp()
    train(model, lambda: model({"label": ids(9, 2), "name": "a", "views": (torch.randn(5, 8), None)}))


@job
def sequence_first():
    model = nn.LSTM(8, 16)
    return train(model, lambda: model(torch.randn(7, 5, 8))[0])


@job
def half():
    model = mlp().bfloat16()
    train(model, lambda: model(input=torch.randn(5, 8).bfloat16()))


@job
def transformer(**options):
    model = Transformer(**options)
    return train(model, lambda: model(labels=ids(9), input_ids=ids(3, 12)))


@job
def transformer_dropout():
    return transformer(dropout=0.1)


@job
def checkpointed():
    return transformer(reentrant=False)


@job
def checkpointed_reentrant():
    return transformer(reentrant=True)


@job
def inside_a_checkpoint():
    model = mlp()
    return train(model, lambda: checkpoint(model, torch.randn(5, 8), use_reentrant=False))


@job
def cnn():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, 2, 1, groups=2)
    model = nn.Sequential(*layers, nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(), nn.Linear(256, 10))
    return [simply(model, 5, 3, 8, 8), model[1].num_batches_tracked.item(), model[1].running_mean.tolist()]


@job
def infer():
    model = Transformer().eval()
    with torch.inference_mode():
        return [model(ids(3, 12)).sum().item().hex() for _ in range(STEPS)]


@job
def infer_in_parts():
    encoder, decoder = mlp(), nn.Linear(4, 8)
    for x, _ in loader(28):
        decoder(encoder(x))


@job
def generate():
    model = Transformer().eval()
    with torch.no_grad():
        for (prompt,) in DataLoader(TensorDataset(ids(18, 12)), 3):
            model(prompt)
            for _ in range(4):
                model(ids(3, 1))


@job
def needs_values():
    class Choosy(nn.Linear):
        def forward(self, x):
            return super().forward(x[: int(x.abs().sum().clamp(1, 2))])

    return simply(Choosy(8, 4), 5, 8)


@job
def side_effects():
    class Log:
        def __init__(self):
            self.items = []

    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.count, self.log, self.dice = mlp(), 0, Log(), random.Random(1)
            self.again = lambda x: self.net(x)

        def note(self, x):
            SEEN.append(x.detach())
            enclosed.append(1)

        def forward(self, x):
            global calls
            calls, self.count = calls + 1, self.count + 1
            self.log.items.append(x)
            self.note(x)
            print("forward")
            warnings.warn("once", stacklevel=1)
            return self.again(x) * random.random() * self.dice.random()

    model, enclosed, hooked = Noisy(), [], []
    model.net.register_forward_hook(lambda *_: hooked.append(1))
    return [simply(model, 5, 8), calls, model.count, *map(len, (SEEN, enclosed, hooked, model.log.items))]


@job
def leaves_no_trace():
    model, data = mlp(), loader()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.randn(5, 8)
    train(model, lambda: model(x), 1, optimizer)  # noqa: F821
    kept = [weakref.ref(x)]
    del x
    freed = [kept[0]() is None]
    simply(model, 5, 8)
    saved = io.BytesIO()
    torch.save(copy.deepcopy(model), saved)
    sizes = [len(saved.getvalue()), sorted(vars(model)), sorted(vars(pickle.loads(pickle.dumps(optimizer))))]
    kinds = [type(iter(pickle.loads(pickle.dumps(data)))).__name__, threading.active_count()]
    kept = [weakref.ref(model), weakref.ref(model[0].weight), weakref.ref(optimizer)]
    del model, optimizer
    gc.collect()
    return [sizes, kinds, freed + [ref() is None for ref in kept], torch.cuda.is_initialized()]


@job
def scripted():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = mlp().eval()
        graphs = torch.jit.trace(model, torch.randn(2, 8)).code, torch.fx.symbolic_trace(model).code
        return [simply(torch.jit.script(mlp()), 5, 8), graphs]


def compiling(model, wrap):
    graphs = []

    def backend(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph

    losses, counters = wrap(model, backend), torch._dynamo.utils.counters
    return [losses, graphs, sum(counters["graph_break"].values())]


@job
def compiled():
    class Mixed(Transformer):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return self.head(self.embedding(x))

    def wrap(model, backend):
        fast = torch.compile(model, backend=backend, fullgraph=True)
        return train(fast, lambda: fast(ids(3, 12)))

    return compiling(Mixed(), wrap)


@job
def compiled_step():
    class Broken(nn.ReLU):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x.relu()

    def wrap(model, backend):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @torch.compile(backend=backend)
        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return [step(x).item().hex() for x, _ in loader(30)]

    return compiling(nn.Sequential(nn.Linear(8, 16), Broken(), nn.Linear(16, 4)), wrap)


@job
def compiled_optimizer():
    def wrap(model, backend):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        optimizer.step = torch.compile(optimizer.step, backend=backend)
        model.compile(backend=backend)
        return train(model, lambda: model(torch.randn(5, 8)), optimizer=optimizer)

    return compiling(mlp(), wrap)


def _rank(rank, store):
    torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore(store, 2), rank=rank, world_size=2)
    simply(nn.parallel.DistributedDataParallel(mlp()), 5, 8)
    torch.distributed.barrier()


@job
def ranks():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    started = torch.multiprocessing.start_processes(_rank, (f"store{os.getpid()}",), 2, False, start_method="fork")
    while not started.join():
        pass
    return started.pids()


@job
def wrong_shape():
    try:
        mlp()(torch.randn(5, 9))
    except RuntimeError as error:
        return [frame.name for frame in traceback.extract_tb(error.__traceback__) if "gputop_probe" in frame.filename]


@job
def out_of_memory():
    class Greedy(nn.Linear):
        def forward(self, x):
            return torch.empty(2**60, dtype=torch.uint8)

    for _ in range(2):
        with contextlib.suppress(RuntimeError):
            nn.Sequential(Greedy(1, 1))(torch.randn(5, 8))
    report, until = Path(os.environ["GPUTOP_FEED"], f"{os.getpid()}.json"), time.monotonic() + 30
    while not report.exists() and time.monotonic() < until:
        time.sleep(0.01)
    return json.loads(report.read_text())["counts"]


@job
def fault():
    model = mlp()
    simply(model, 5, 8)
    sys.modules["gputop_probe.steps"].Steps.backward = lambda *_: 1 / 0
    return len(simply(model, 5, 8))


@job
def folder_gone():
    watcher = sys.modules["gputop_probe.routine"].WATCHER
    watcher.start("gone")
    return [len(simply(mlp(), 5, 8)), os.path.exists("gone")]


@job
def told():
    import gputop

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gputop.probe() as probe:
        for _ in range(STEPS):
            train(model, lambda: model(torch.randn(5, 8)), 2, optimizer)
            probe.step(tokens=70)


@job
def started_late():
    import gputop

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with gputop.probe():
        for _ in range(STEPS):
            train(model, lambda: model(torch.randn(5, 8)), 1, optimizer)
            scheduler.step()


@job
def uncaught_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


@job
def first_step_too_large():
    model = mlp()
    torch.optim.SGD(model.parameters(), 0.1)
    with torch.no_grad():
        [model(x) for x, _ in loader()]
    with contextlib.suppress(RuntimeError):
        model(torch.zeros(1, 8).expand(2**50, 8))


@job
def watches_a_held_out_loss():
    model, held_out = mlp(), torch.randn(100, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, _ in loader(30):
        train(model, lambda: model(x), 1, optimizer)  # noqa: B023
        with torch.no_grad():
            model(held_out)


@job
def uncaught_interrupt():
    simply(mlp(), 5, 8)
    raise KeyboardInterrupt


@job
def launcher():
    torch.optim.SGD(mlp().parameters(), 0.1)
    return len(list(loader()))


def run(folder, name):
    output = os.open(folder / f"{name}.txt", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    torch.manual_seed(0)
    random.seed(0)
    (folder / f"{name}.pid").write_text(str(os.getpid()))
    (folder / f"{name}.json").write_text(json.dumps(JOBS[name]()))
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch._subclasses.FakeTensorMode():  # its imports, once for all
        torch.empty(1) + 1
    torch.compile(lambda x: x + 1, backend="eager")(torch.empty(1))
    torch._dynamo.utils.counters.clear()
    torch._logging.set_logs(dynamo=40)
    gc.freeze()
    for name in sys.argv[2:] or JOBS:
        os.waitpid(os.fork() or run(Path(sys.argv[1]), name), 0)
