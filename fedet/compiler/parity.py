"""The parity checker: several steps of `Trainer.fit` against the plain PyTorch loop."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fedet.compiler.eager import SharedNoise, holding
from fedet.compiler.pipeline import export
from fedet.compiler.subject import Subject
from fedet.program import Program
from fedet.runtime import Trainer
from fedet.runtime.session import draw
from fedet.runtime.trainer import random_streams

_EPOCHS, _MOMENTUM, _WEIGHT_DECAY = 2, 0.9, 0.01


def check_parity(
    model: torch.nn.Module,
    loss: Callable[..., torch.Tensor],
    example: tuple[Any, Any],
    *,
    optimize: bool = True,
    tolerance: float = 1e-4,
    lr: float = 0.01,
) -> Program:
    """Export a model, and assert that it trains as it does in PyTorch. Returns the program.

    Export itself compares the loss, gradients and outputs of single steps. This adds two epochs of
    SGD with momentum and weight decay, each a full batch and a short one, with shared dropout
    masks. It compares the mean loss and the state, relative to each tensor's largest magnitude.
    """
    program = export(model, loss, example, optimize=optimize)
    subject, trainer = Subject(model, loss, example), Trainer(program)
    size = subject.batch_size
    short = max(size // 2, program.manifest.min_rows)
    parts = zip(subject.inputs, subject.batch(size), subject.batch(short), strict=True)
    data = subject.pair([torch.cat([a, b]) if spec.batched else a for spec, a, b in parts])
    start = trainer.state_dict()
    fit = trainer.fit(
        data, epochs=_EPOCHS, lr=lr, momentum=_MOMENTUM, weight_decay=_WEIGHT_DECAY, shuffle=False
    )

    total, (_, rng) = 0.0, random_streams(0)
    with holding(subject, start, training=True):
        parameters = list(subject.parameters.values())
        gradients = [parameter.grad for parameter in parameters]
        optimizer = torch.optim.SGD(parameters, lr, _MOMENTUM, weight_decay=_WEIGHT_DECAY)
        try:
            for rows in [size, short] * _EPOCHS:
                optimizer.zero_grad()
                with SharedNoise(draw(program.manifest.noise, rows, rng)):
                    value = subject.call(subject.batch(rows))[0]
                value.backward()
                optimizer.step()
                total += value.item() * rows
        finally:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        expected = {name: subject.tensor(name).detach().numpy().copy() for name in start}

    expected["the mean loss"] = np.array(total / (_EPOCHS * (size + short)))
    actual = trainer.state_dict() | {"the mean loss": np.array(fit.loss)}
    # A tensor that only ever receives rounding noise, such as a zero bias before BatchNorm, has no
    # magnitude of its own to be measured against.
    floor = lr * 1e-6
    differences = [
        f"{name} differs by {gap:.3g}, where it reaches {scale:.3g}"
        for name, want in expected.items()
        if not (gap := np.abs(actual[name] * 1.0 - want).max(initial=0))
        <= tolerance * (scale := np.abs(want).max(initial=0)) + floor
    ]
    if differences:
        raise AssertionError("Training differs from PyTorch:\n- " + "\n- ".join(differences))
    return program
