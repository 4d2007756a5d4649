"""What transforms and schedules add to a step: `python -m benchmarks.transforms --help`."""

import argparse
import statistics
import time

import fedet
from benchmarks.models import MODELS
from fedet import optim


def unchanged(gradients, step):
    """A user's transform with no work of its own, so that all its cost is fedet's."""
    return gradients


def variants(state):
    return {
        "none": {},
        "a function that does nothing": {"transform": unchanged},
        "`optim.add`": {"transform": optim.add({n: 0 * w for n, w in state.items()})},
        "`proximal_mu`": {"proximal_mu": 0.01},
        "`clip_norm`": {"clip_norm": 1.0},
        "a cosine schedule": {"lr_schedule": "cosine"},
    }


def measure(name, rows, steps, rounds):
    """CPU seconds of a step for each variant, a sample a round."""
    model, loss, batch = MODELS[name]()
    trainer = fedet.Trainer(fedet.export(model, loss, batch(rows)), threads=1)
    data, start = batch(rows * steps), trainer.state_dict()
    options = variants(start)
    samples = {variant: [] for variant in options}
    for _ in range(rounds):
        for variant, keywords in options.items():
            trainer.load_state_dict(start)
            began = time.process_time()
            trainer.fit(data, lr=0.01, momentum=0.9, **keywords)
            samples[variant].append((time.process_time() - began) / steps)
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="lenet")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    samples = measure(options.model, options.batch, options.steps, options.rounds)
    print("| Added to SGD with momentum | ms a step | Over none |\n|---|---|---|")
    for variant, seconds in samples.items():
        # Neighbours in time share the machine's load, so compare round by round.
        ratio = statistics.median(a / b for a, b in zip(seconds, samples["none"], strict=True))
        print(f"| {variant} | {statistics.median(seconds) * 1e3:.2f} | {ratio - 1:+.1%} |")


if __name__ == "__main__":
    main()
