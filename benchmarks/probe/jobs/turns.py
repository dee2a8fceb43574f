"""Trains for some steps at each line of input, and prints their times and losses: python turns.py LAYERS WIDTH"""

import json
import sys
import threading
import time
from itertools import chain, islice, repeat

import torch
from torch import nn

BATCH, STEPS_A_TURN, STEPS_AN_EPOCH = 32, 5, 100
layers, width = map(int, sys.argv[1:])
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1)) for _ in range(layers)]
model = nn.Sequential(*blocks, nn.Linear(width, 10))
data = torch.utils.data.TensorDataset(
    torch.randn(BATCH * STEPS_AN_EPOCH, width), torch.arange(BATCH * STEPS_AN_EPOCH) % 10
)
loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True)
optimizer, loss_of = torch.optim.SGD(model.parameters(), 0.01), nn.CrossEntropyLoss()
batches = chain.from_iterable(repeat(loader))
# The C library is faster in a process that has never had a second thread. Any job on a GPU has.
threading.Thread().start()
for _ in sys.stdin:
    losses, began, began_cpu = [], time.perf_counter(), time.thread_time()
    for inputs, labels in islice(batches, STEPS_A_TURN):
        optimizer.zero_grad()
        loss = loss_of(model(inputs), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
    wall, cpu = (time.perf_counter() - began) / STEPS_A_TURN, (time.thread_time() - began_cpu) / STEPS_A_TURN
    others = time.process_time() - time.thread_time()
    print(json.dumps({"wall": wall, "cpu": cpu, "others": others, "at": began, "losses": losses}), flush=True)
