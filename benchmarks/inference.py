"""An inference file on ExecuTorch's own runtime: its size, and its time over `Trainer.predict`."""

import argparse
import statistics
import time
from functools import partial

import torch
from executorch.runtime import Runtime

import fedet
from benchmarks.models import MODELS
from fedet.runtime.bindings import set_thread_count


def seconds(call, repeats):
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


def ratio(ours, theirs, rounds):
    """The median of interleaved ratios of CPU time, each over about 10 ms."""
    ours(), theirs()
    repeats = max(1, round(0.01 / seconds(theirs, 2)))
    return statistics.median(
        seconds(ours, repeats) / seconds(theirs, repeats) for _ in range(rounds)
    )


def measure(name, rows, rounds):
    torch.manual_seed(0)
    model, loss, make_batch = MODELS[name]()
    x, y = make_batch(rows)
    pte = fedet.export_inference(model, x).to_bytes()
    forward = Runtime.get().load_program(pte).load_method("forward")
    trainer = fedet.Trainer(fedet.export(model, loss, (x, y)))
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    times = [
        ratio(partial(forward.execute, [part]), partial(trainer.predict, part.numpy()), rounds)
        for part in (x[:1], x)
    ]
    cells = " | ".join(f"{figure:.2f}" for figure in (len(pte) / weights, *times))
    print(f"| `{name}` | {weights / 1e3:,.0f} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    set_thread_count(1)
    print(f"| Model | Weights, kB | File over weights | Time, 1 row | Time, {args.batch} rows |")
    print("|---|---|---|---|---|")
    for name in args.models:
        measure(name, args.batch, args.rounds)


if __name__ == "__main__":
    main()
