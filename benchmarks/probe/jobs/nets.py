"""Models and data for the jobs, with the FLOPs of a forward pass for one sample by the textbook formulas."""

import time
from itertools import pairwise
from typing import Any

import torch
from torch import nn

WIDTH, LAYERS, WORDS, LENGTH = 128, 2, 1000, 64
SIDE, CHANNELS = 32, (3, 16, 32, 64)


def transformer_flops(width: int, layers: int, length: int, words: int) -> int:
    return length * (layers * (24 * width**2 + 4 * length * width) + 2 * width * words)


TRANSFORMER_FLOPS = transformer_flops(WIDTH, LAYERS, LENGTH, WORDS)
_CONVOLUTIONS = [2 * 9 * a * b * (SIDE >> i) ** 2 for i, (a, b) in enumerate(pairwise(CHANNELS))]
CNN_FLOPS = sum(_CONVOLUTIONS) + 2 * CHANNELS[-1] * 10
CNN_TRAINING_FLOPS = 3 * CNN_FLOPS - _CONVOLUTIONS[0]  # the image needs no gradient


def cnn() -> Any:
    layers = []
    for inputs, outputs in pairwise(CHANNELS):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(CHANNELS[-1], 10))


def transformer() -> Any:
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.TransformerEncoder(layer, LAYERS), nn.Linear(WIDTH, WORDS))
    model[2].weight = model[0].weight
    return model


class Slow:
    """Images, or token ids, each of which takes a while to read."""

    def __init__(self, items: int, seconds: float, words: bool = False) -> None:
        self.seconds = seconds
        self.inputs = torch.randint(WORDS, (items, LENGTH)) if words else torch.randn(items, 3, SIDE, SIDE)
        self.labels = self.inputs.roll(-1, 1) if words else torch.randint(10, (items,))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds)
        return self.inputs[index], self.labels[index]


def loss_of(logits: Any, labels: Any) -> Any:
    return nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())
