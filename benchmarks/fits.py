"""Whole fits beside eager PyTorch's, in CPU time: short batches, and epochs over frozen layers."""

import os
import statistics
import time

import torch

from benchmarks.models import MODELS
from benchmarks.workloads import BATCHES, WORKLOADS

ROUNDS, STEPS = 5, 8


def seconds(*calls):
    """The median of each, over interleaved rounds."""
    samples = [[] for _ in calls]
    for _ in range(ROUNDS + 1):
        for call, own in zip(calls, samples, strict=True):
            start = time.process_time()
            call()
            own.append(time.process_time() - start)
    return [statistics.median(own[1:]) for own in samples]


def fits(build, exported):
    """A function that gives fedet's fit and eager's, for a batch size and some epochs."""
    import fedet

    torch.manual_seed(0)
    model, loss, make = build()
    trainer = fedet.Trainer(fedet.export(model, loss, make(exported), progress=False), threads=1)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-4, 0.9)

    def both(rows, epochs):
        x, y = make(rows * STEPS)

        def eager():
            for _ in range(epochs):
                for batch in torch.randperm(len(x)).split(rows):
                    optimizer.zero_grad()
                    loss(model(x[batch]), y[batch]).backward()
                    optimizer.step()

        options = {"epochs": epochs, "batch_size": rows, "lr": 1e-4, "momentum": 0.9}
        return lambda: trainer.fit((x, y), **options), eager

    return both


def main():
    os.environ["FEDET_RUNTIME"] = "lean"
    torch.set_num_threads(1)
    print("| Exported at 32 | 4 rows over 32 | 4 rows over eager's | 1 row over eager's |")
    print("| --- | --- | --- | --- |")
    for name in ("lenet", "cnn", "sensor", "resnet8", "keywords"):
        both = fits(MODELS[name], 32)
        full, *short = seconds(both(32, 1)[0], *both(4, 1), *both(1, 1))
        cells = short[0] / full, short[0] / short[1], short[2] / short[3]
        print(f"| `{name}` |", " | ".join(f"{cell:.2f}" for cell in cells), "|", flush=True)
    print("\n| Five epochs | Over eager's |\n| --- | --- |")
    for name in ("mobilenet_v2_head", "mobilenet_v3_last"):
        ours, theirs = seconds(*fits(WORKLOADS[name], BATCHES[name])(BATCHES[name], 5))
        print(f"| `{name}` | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
