"""LoRA on a language model: export, files, memory and a step beside eager PyTorch's.

Each export and each trainer has a fresh process, and fedet's trainers have no torch. The trainers
take turns, a step at a time, on one thread.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.memory import status

LENGTH, LR, COMPARED_STEPS = 128, 0.05, 4
TEXT = Path(__file__).parents[1] / "docs" / "federation.md"
BUILDS = {
    "float32": {},
    "int8": {"quantize": "int8"},
    "int8, recompute": {"quantize": "int8", "recompute": True},
}


def build(name):
    """A model with adapters, and its tokens. `llama-1b` has the shape of Llama 3.2's smallest."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "llama-1b":
        config = transformers.LlamaConfig(
            vocab_size=128_256,
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=16,
            num_attention_heads=32,
            num_key_value_heads=8,
            tie_word_embeddings=True,
        )
        model, tokens = transformers.LlamaForCausalLM(config), torch.randint(128_256, (4096,))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        text = TEXT.read_text(encoding="utf-8") * 3
        tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text)[:4096])
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=8, task_type="CAUSAL_LM")  # For Llama's kind, on q and v.
    return peft.get_peft_model(model, adapter), tokens.view(-1, LENGTH)


def loss(out, y):
    from torch.nn.functional import cross_entropy

    return cross_entropy(out.logits[:, :-1].flatten(0, 1), y[:, 1:].flatten())


def export(name, rows, options, path):
    import fedet

    model, tokens = build(name)
    start = time.perf_counter()
    fedet.export(model, loss, (tokens[:rows], tokens[:rows]), **options).save(path)
    seconds = time.perf_counter() - start
    np.save(Path(path).with_name("tokens.npy"), tokens.numpy())
    weights = sum(parameter.numel() for parameter in model.parameters())
    return {"seconds": seconds, "peak": status("VmHWM"), "weights": weights}


def eager_trainer(name, _):
    import torch

    model, _ = build(name)
    own = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(own.values(), LR)

    def step(batch):
        optimizer.zero_grad()
        loss(model(torch.tensor(batch)), torch.tensor(batch)).backward()
        optimizer.step()

    return step, lambda: {name: p.detach().numpy().copy() for name, p in own.items()}


def fedet_trainer(_, path):
    import fedet

    trainer = fedet.Trainer(fedet.load(path), threads=1)
    assert "torch" not in sys.modules
    return lambda batch: trainer.fit((batch, batch), lr=LR), trainer.state_dict


def train(name, rows, path, is_eager):
    """Takes a step for each line of input, and says how long it took."""
    start = time.perf_counter()
    step, state = (eager_trainer if is_eager else fedet_trainer)(name, path)
    loading, first, anonymous = time.perf_counter() - start, state(), 0
    tokens = np.load(Path(path).with_name("tokens.npy"))
    for number, _ in enumerate(sys.stdin):
        start = time.process_time()
        step(tokens.take(range(number * rows, (number + 1) * rows), 0, mode="wrap"))
        seconds, anonymous = time.process_time() - start, max(anonymous, status("RssAnon"))
        if number == COMPARED_STEPS - 1:
            now = state()
            np.save(f"{path}.npy", np.concatenate([(now[n] - first[n]).ravel() for n in first]))
        print(seconds, flush=True)
    return {"loading": loading, "peak": status("VmHWM"), "anonymous": anonymous}


def start(function, *arguments):
    command = [
        sys.executable,
        "-m",
        "benchmarks.language",
        "--call",
        function,
        json.dumps(arguments),
    ]
    runtime = "torch" if function == "export" else "lean"
    environment = os.environ | {"FEDET_RUNTIME": runtime, "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def result_of(process):
    return json.loads(process.communicate(timeout=3600)[0])


def measure(name, rows, builds, steps, folder):
    paths = {label: str(folder / f"{label} {rows}.pte") for label in ("eager", *builds)}
    exports = {b: result_of(start("export", name, rows, BUILDS[b], paths[b])) for b in builds}
    for label in builds:  # The first load verifies the file.
        result_of(start("train", name, rows, paths[label], False))
    trainers, times = {}, {label: [] for label in paths}
    for _ in range(steps):
        for label, path in paths.items():
            if label not in trainers:
                trainers[label] = start("train", name, rows, path, label == "eager")
            print(file=trainers[label].stdin, flush=True)
            times[label].append(float(trainers[label].stdout.readline()))
    changes = {label: np.load(f"{path}.npy").astype(float) for label, path in paths.items()}
    for label, process in trainers.items():
        found, own, eager = result_of(process), changes[label], changes["eager"]
        ratio = statistics.median(np.divide(times[label], times["eager"])[1:])
        cells = [label, rows, found["peak"] >> 20, found["anonymous"] >> 20]
        cells += [f"{statistics.median(times[label][1:]):.2f}", f"{ratio:.2f}"]
        if made := exports.get(label):
            cells += [
                f"{own @ eager / np.linalg.norm(own) / np.linalg.norm(eager):.4f}",
                f"{Path(paths[label]).stat().st_size / made['weights']:.2f}",
                f"{found['loading']:.2f}",
                f"{made['seconds']:.0f} s, {made['peak'] / 2**30:.1f} GiB",
            ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="or llama-1b")
    parser.add_argument("--builds", nargs="+", choices=list(BUILDS), default=list(BUILDS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        function = {"export": export, "train": train}[options.call[0]]
        print(json.dumps(function(*json.loads(options.call[1]))))
        return
    heads = ["Build", "Batch", "Peak RSS, MiB", "Not file-backed, MiB", "Step, s", "Over eager's"]
    heads += ["Cosine", "Bytes a weight", "Load, s", "Export"]
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    for rows in options.batches:
        with tempfile.TemporaryDirectory() as folder:
            steps = max(options.steps, COMPARED_STEPS)
            measure(options.model, rows, options.builds, steps, Path(folder))


if __name__ == "__main__":
    main()
