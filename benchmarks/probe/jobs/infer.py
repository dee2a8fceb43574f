"""An inference loop: python infer.py [loader]"""
# mypy: disable-error-code="import-not-found, misc"

import sys

import nets
import torch
from stopwatch import STEPS, Stopwatch

loaded = "loader" in sys.argv
model, data = nets.cnn().eval(), nets.Slow(32 * STEPS, 0.0002)
batches = torch.utils.data.DataLoader(data, 32) if loaded else zip(data.inputs.split(32), data.labels.split(32))
watch, right = Stopwatch(), 0
with torch.inference_mode():
    for images, labels in batches:
        watch.got_data()
        right += (model(images).argmax(1) == labels).sum().item()
        watch.stepped()
watch.show(model, loaded, batch_size=32, precision="fp32", flops=32 * nets.CNN_FLOPS, workload="infer")
