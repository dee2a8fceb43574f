"""A plain training loop: two epochs, each followed by evaluation and a checkpoint. It also runs under torchrun."""
# mypy: disable-error-code="import-not-found, misc"

import argparse
import io
import os

import nets
import torch
from stopwatch import STEPS, Stopwatch
from torch.utils.data import DataLoader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transformer", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--start", help="fork or spawn")
    args = parser.parse_args()
    batch, words = 4 if args.transformer else 16, args.transformer
    model = net = nets.transformer() if words else nets.cnn()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(net)
    if args.compile:
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    data = nets.Slow(batch * args.accumulate * STEPS // 2, 0.006 if args.workers else 0.001, words)
    loader = DataLoader(data, batch, shuffle=True, num_workers=args.workers, multiprocessing_context=args.start)
    held_out = DataLoader(nets.Slow(100, 0.001, words), 25)
    optimizer, watch = torch.optim.AdamW(model.parameters()), Stopwatch()
    for _ in range(2):
        model.train()
        watch.resume()
        for index, (inputs, labels) in enumerate(loader, 1):
            watch.got_data()
            with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
                loss = nets.loss_of(model(inputs), labels)
            loss.backward()
            if index % args.accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
                watch.stepped()
            watch.wants_data()
        model.eval()
        with torch.no_grad():
            print(sum(nets.loss_of(model(inputs), labels).item() for inputs, labels in held_out))
        torch.save(model.state_dict(), io.BytesIO())
    flops = batch * args.accumulate * (3 * nets.TRANSFORMER_FLOPS if words else nets.CNN_TRAINING_FLOPS)
    facts = {"workers": args.workers, "accumulation_steps": args.accumulate, "compiled": args.compile}
    watch.show(net, batch_size=batch, precision="bf16" if args.bf16 else "fp32", flops=flops, workload="train", **facts)


if __name__ == "__main__":
    main()
