"""The parity checker: several steps of `Trainer.fit` against the plain PyTorch loop."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fedet.compiler import frozen
from fedet.compiler.check import TOLERANCE, differences, nudged
from fedet.compiler.eager import Arrays, SharedNoise, shaken, with_state
from fedet.compiler.lengths import at_each_length, evened, vary_lengths
from fedet.compiler.pipeline import export
from fedet.compiler.task import Task
from fedet.program import Manifest, Program
from fedet.runtime import Trainer
from fedet.runtime.batches import NOISE, random_stream
from fedet.runtime.session import draw

_EPOCHS, _MOMENTUM, _WEIGHT_DECAY = 2, 0.9, 0.01


def check_parity(
    model: torch.nn.Module,
    loss: Callable[..., torch.Tensor],
    example: tuple[Any, Any],
    *,
    optimize: bool = True,
    tolerance: float = TOLERANCE,
    lr: float = 0.01,
    quantize: str | None = None,
    recompute: bool = False,
    lengths: Sequence[int] | None = None,
    pad: Mapping[str, float | None] | None = None,
) -> Program:
    """Export a model, and assert that it trains as it does in PyTorch. Returns the program.

    Export itself compares the loss, gradients and outputs of single steps. This adds two epochs of
    SGD with momentum and weight decay, each a full batch and a short one, with shared dropout
    masks. It compares the mean loss and the state, relative to each tensor's largest magnitude.

    The last four arguments are those of `export`. With ``quantize`` PyTorch trains on the same
    rounded weights, and with ``lengths`` both train once at each length.
    """
    options: dict[str, Any] = {"quantize": quantize, "lengths": lengths, "pad": pad}
    program = export(model, loss, example, optimize=optimize, recompute=recompute, **options)
    task = Task(model, loss, example if lengths is None else evened(example, pad))
    vary_lengths(task, lengths, pad)
    task.inputs = list(program.manifest.inputs)
    if quantize:
        buffers = [spec.name for spec in program.manifest.buffers]
        with warnings.catch_warnings(action="ignore"):  # Export has given them.
            frozen.set_aside(task, buffers, quantize=True, pack=False)
    for each in at_each_length(task):
        if found := _differences_after_training(each, program, lr, tolerance):
            length = f" at length {each.length}" if each.length else ""
            raise AssertionError(f"After training{length}:\n- " + "\n- ".join(found))
    return program


def _differences_after_training(
    task: Task, program: Program, lr: float, tolerance: float
) -> list[str]:
    size, trainer = task.batch_size, Trainer(program)
    short = max(size // 2, program.manifest.min_rows)
    parts = zip(task.inputs, task.batch(size), task.batch(short), strict=True)
    data = task.pair([torch.cat([a, b]) if spec.batched else a for spec, a, b in parts])
    start = trainer.state_dict()
    fit = trainer.fit(
        data, epochs=_EPOCHS, lr=lr, momentum=_MOMENTUM, weight_decay=_WEIGHT_DECAY, shuffle=False
    )

    def oracle(state: Arrays, task: Task = task) -> Arrays:
        return _train_eagerly(task, state, [size, short] * _EPOCHS, program.manifest, lr)

    def again(amount: float) -> Arrays:
        return oracle(nudged(start, amount, rng), shaken(task, amount, rng))

    rng = np.random.default_rng(0)
    actual = trainer.state_dict() | {"the mean loss": np.array(fit.loss)}
    return differences(actual, oracle(start), again, tolerance)


def _train_eagerly(
    task: Task, state: Arrays, batches: list[int], manifest: Manifest, lr: float
) -> Arrays:
    total, rng = 0.0, random_stream(0, NOISE)
    parameters = list(task.parameters.values())
    gradients = [parameter.grad for parameter in parameters]
    with with_state(task, state, training=True):
        optimizer = torch.optim.SGD(parameters, lr, _MOMENTUM, weight_decay=_WEIGHT_DECAY)
        try:
            for rows in batches:
                optimizer.zero_grad()
                batch = task.batch(rows)
                position = manifest.position([tensor.numpy() for tensor in batch], rows)
                with SharedNoise(draw(manifest.noise, position, rng)):
                    loss = task.call(batch)[0]
                loss.backward()
                optimizer.step()
                total += loss.item() * rows
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        results = {name: task.tensor(name).detach().numpy().copy() for name in state}
    return results | {"the mean loss": np.array(total / sum(batches))}
