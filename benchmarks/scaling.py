"""How cost grows with the work, whether memory leaks, and how long export takes.

python -m benchmarks.scaling [--only growth|leaks]
"""

import argparse
import statistics
import time

import torch

import fedet
from benchmarks import memory, models, tables

ROUNDS, STEPS, LOADS = 9, 10_000, 200


def exported(builder, rows):
    torch.manual_seed(0)
    model, loss, make = builder()
    data, start = make(rows), time.perf_counter()
    return fedet.export(model, loss, data), data, time.perf_counter() - start


def growth(title, *cases):
    """The larger case over the smaller: work, time, working memory and file size."""
    loaded = []
    for program, data, _ in cases:
        start = memory.heap()
        trainer = fedet.Trainer(program, threads=1)
        trainer.fit(data, lr=1e-4)
        loaded.append((trainer, data, memory.heap() - start))

    def seconds(trainer, data, _):
        start = time.perf_counter()
        trainer.fit(data, epochs=4, lr=1e-4, momentum=0.9)
        return time.perf_counter() - start

    (small, *_), (large, *_) = cases
    ratios = (
        large.manifest.flops / small.manifest.flops,
        statistics.median(seconds(*loaded[1]) / seconds(*loaded[0]) for _ in range(ROUNDS)),
        loaded[1][2] / loaded[0][2],
        len(large.to_bytes()) / len(small.to_bytes()),
    )
    return [title, *(f"{ratio:.1f}" for ratio in ratios)]


def drift(action, count):
    """Megabytes that the resident size gains over `count` repeats, after a warm-up."""
    action(count // 20)
    start = memory.resident()
    action(count)
    return f"{(memory.resident() - start) / 1e6:+.1f} MB"


def resnet18():
    from examples.resnet18 import build_model  # It would warm the first export's imports.

    return models.classifier(build_model(full=True), (3, 32, 32))


def growth_table():
    rows = [
        growth(f"`{builder.__name__}`, batch 32 to 320", *(exported(builder, n) for n in (32, 320)))
        for builder in (models.lenet, models.cnn, models.transformer)
    ]
    sides = (exported(lambda side=side: models.resnet8(side), 32) for side in (32, 101))
    rows.append(growth("`resnet8`, 32 x 32 to 101 x 101", *sides))
    return tables.table("Growth", ["Change", "Work", "Time", "Working memory", "File"], rows)


def leaks_table():
    program, data, lenet_seconds = exported(models.lenet, 32)

    def load(count):
        for _ in range(count):
            fedet.Trainer(fedet.load(program.to_bytes())).fit(data)

    trainer = fedet.Trainer(program, threads=1)
    steps = drift(lambda count: trainer.fit(data, epochs=count, lr=1e-4, momentum=0.9), STEPS)
    rows = [
        [f"Resident size over {STEPS:,} steps of `lenet`", steps],
        [f"Resident size over {LOADS} loads of `lenet`", drift(load, LOADS)],
        ["Export of `lenet`, with the compiler's import", f"{lenet_seconds:.1f} s"],
        ["Export of ResNet-18, every layer trainable", f"{exported(resnet18, 32)[2]:.0f} s"],
    ]
    return tables.table("Leaks and export", ["Measure", "Result"], rows)


def main():
    parts = {"leaks": leaks_table, "growth": growth_table}  # The first export is the cold one.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    torch.set_num_threads(1)
    for name in [only] if only else parts:
        print(parts[name](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
