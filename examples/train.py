"""A small training job for docs/guide/speed-up.md. It needs only torch, and runs on the CPU where there is no GPU."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    """Random images. Sleeping stands in for a read from remote storage, and a busy loop for decoding."""

    def __init__(self, size: int, read_ms: float, decode_ms: float) -> None:
        self.size, self.read_s, self.decode_s = size, read_ms / 1000, decode_ms / 1000

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(self.read_s)
        until = time.process_time() + self.decode_s
        while time.process_time() < until:
            pass
        return torch.randn(3, 32, 32), index % 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--read-ms", type=float, default=2)
    parser.add_argument("--decode-ms", type=float, default=0)
    args = parser.parse_args()

    device, width = "cuda" if torch.cuda.is_available() else "cpu", args.width
    images = Images(args.steps * args.batch_size, args.read_ms, args.decode_ms)
    loader = DataLoader(images, args.batch_size, num_workers=args.workers)
    model = nn.Sequential(
        nn.Conv2d(3, width, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2 * width, 10),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    ends = []
    for inputs, labels in loader:
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ends.append(time.perf_counter())
    later = ends[len(ends) // 5 :]
    print(f"{args.batch_size * (len(later) - 1) / (later[-1] - later[0]):.1f} samples/s, loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
