"""Lightning, with its validation before and during training: python lit.py [DEVICES]"""
# mypy: disable-error-code="import-not-found, misc"

import sys
from typing import Any

import lightning
import nets
import torch
from stopwatch import STEPS, Stopwatch
from torch.utils.data import DataLoader

watch, devices = Stopwatch(), int(sys.argv[1]) if sys.argv[1:] else 1


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nets.cnn()

    def training_step(self, batch: Any) -> Any:
        loss = nets.loss_of(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: Any) -> None:
        self.log("held_out", nets.loss_of(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())

    def on_train_epoch_start(self) -> None:
        watch.resume()

    def on_train_batch_end(self, *_: Any) -> None:
        watch.stepped()


class Timed(nets.Slow):
    def __getitems__(self, indices: list[int]) -> Any:
        watch.wants_data()
        items = [self[index] for index in indices]
        watch.got_data()
        return items


task = Task()
trainer = lightning.Trainer(accelerator="cpu", devices=devices, max_epochs=2, logger=False, enable_checkpointing=False)
trainer.fit(task, DataLoader(Timed(16 * devices * STEPS // 2, 0.001), 16), DataLoader(nets.Slow(100, 0.001), 25))
facts = {"accumulation_steps": 1, "workload": "train", "workers": 0}
watch.show(task, batch_size=16, precision="fp32", flops=16 * nets.CNN_TRAINING_FLOPS, **facts)
