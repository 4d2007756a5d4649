"""A step of DP-SGD beside Opacus's, interleaved: `python -m benchmarks.record_dp --help`.

A step is a Poisson draw, clipping, noise and SGD with momentum. Opacus gets its rows by indexing,
which is faster than its loader. Both sides have GroupNorm in place of BatchNorm.
"""

import argparse
import copy
import statistics
import sys
import time
import warnings

import torch
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedet
from benchmarks import workloads
from benchmarks.models import MODELS
from benchmarks.peers import BATCHES, LR, builder, call, rows

MOMENTUM = 0.9
NORM, NOISE = 1.0, 1.1
SLICE = 0.2
"""Seconds that one side runs before the next has its turn."""


def with_fedet(model, loss, data, size, threads):
    program = fedet.export(model, loss, rows(data, slice(size)), per_example=True, progress=False)
    trainer = fedet.Trainer(program, threads=threads)
    private = fedet.RecordDP(clipping_norm=NORM, noise_multiplier=NOISE)
    return lambda steps: trainer.fit(data, steps=steps, lr=LR, momentum=MOMENTUM, record_dp=private)


def with_opacus(model, loss, data, size, mode):
    """Ghost clipping needs the loss as a module, so it runs only for a plain classifier."""
    if mode == "ghost" and (data[1].dim() > 1 or data[1].is_floating_point()):
        raise NotImplementedError("a loss other than the cross-entropy of one label a row")
    model = ModuleValidator.fix(copy.deepcopy(model)).train()
    for module in (m for m in model.modules() if getattr(m, "inplace", False)):
        module.inplace = False  # Opacus's hooks cannot follow a write in place.
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], LR, MOMENTUM)
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        data_loader=DataLoader(TensorDataset(data[1]), size),
        noise_multiplier=NOISE,
        max_grad_norm=NORM,
        grad_sample_mode=mode,
    )

    def ghost(output, y):
        return rest[0](getattr(output, "logits", output), y)

    def train(steps):
        for _ in range(steps):
            x, y = rows(data, (torch.rand(size * BATCHES) < 1 / BATCHES).nonzero()[:, 0])
            if len(y):
                optimizer.zero_grad()
                (ghost if mode == "ghost" else loss)(call(model, x), y).backward()
                optimizer.step()

    train(1)
    return train


def measure(name, size, options):
    """The median seconds of a step, for each side that can run the model."""
    torch.manual_seed(0)
    model, loss, make = builder(name)()
    if any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in model.modules()):
        model = ModuleValidator.fix(model)
    data = make(size * BATCHES)
    sides = {"fedet": with_fedet(model, loss, data, size, options.threads)}
    for mode in ("hooks", "ghost"):
        try:
            with warnings.catch_warnings(action="ignore"):
                sides[mode] = with_opacus(model, loss, data, size, mode)
        except Exception as error:
            print(f"{name}, {mode}: {error!r:.200}", file=sys.stderr)
    clock = time.process_time if options.threads == 1 else time.perf_counter

    def timed(train, steps):
        start = clock()
        with warnings.catch_warnings(action="ignore"):
            train(steps)
        return (clock() - start) / steps

    counts = {side: max(round(SLICE / timed(train, 1)), 2) for side, train in sides.items()}
    turns = [[timed(sides[side], counts[side]) for side in sides] for _ in range(options.rounds)]
    return dict(zip(sides, map(statistics.median, zip(*turns, strict=True)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument(
        "--workloads", nargs="*", choices=workloads.WORKLOADS, metavar="NAME",
        help="in place of --models, those of devices at their own batch sizes (default: all)",
    )  # fmt: skip
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--threads", type=int, default=1, help="one is timed in CPU time")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(
        "| Model | fedet, ms | Opacus hooks, ms | Opacus ghost, ms | Ratio |\n" + "|---" * 5 + "|"
    )
    ratios, cases = [], dict.fromkeys(options.models, options.batch)
    if options.workloads is not None:
        cases = {name: workloads.BATCHES[name] for name in options.workloads or workloads.WORKLOADS}
    for name, size in cases.items():
        times = measure(name, size, options)
        cells = [
            f"{times[s] * 1e3:.1f}" if s in times else "fails" for s in ("fedet", "hooks", "ghost")
        ]
        own, ratio = times.pop("fedet"), ""
        if times:
            ratios.append(own / min(times.values()))
            ratio = f"{ratios[-1]:.2f}"
        print(f"| {name} | {' | '.join(cells)} | {ratio} |", flush=True)
    if ratios:
        print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
