"""What running the model eagerly tells before any tracing: its state, and what rules it out."""

import warnings
from dataclasses import dataclass

import torch
from torch import nn

from fedet.compiler.capture.layers import Layers
from fedet.compiler.capture.trace import Problems
from fedet.compiler.eager import SharedNoise, holding
from fedet.compiler.subject import Subject, dtype_name
from fedet.errors import FedetWarning


@dataclass(frozen=True)
class Survey:
    buffers: tuple[str, ...]
    """The tensors, other than trainable ones, that a training step changes."""
    min_rows: int
    """The smallest batch that PyTorch itself trains on."""
    problems: tuple[str, ...]


def survey(subject: Subject) -> Survey:
    """Raises `Problems` if there is no point in tracing; else returns any beside the facts."""
    problems, layers = _static_problems(subject), Layers(subject.model)
    if any(tensor.device.type != "cpu" for tensor in subject.tensors().values()):
        raise Problems([*problems, "The model is not on the CPU. Call model.cpu()."])
    if any(map(nn.parameter.is_lazy, subject.tensors().values())):
        raise Problems([*problems, "The model has lazy parameters. Call it once before export."])
    try:
        with layers.watching():
            buffers, found = _probe(subject)
    except Problems as error:
        raise Problems(problems + error.problems) from None
    except Exception as error:
        cause = f"{layers.current} fails on the example in PyTorch itself: {error!r}"
        raise Problems([*problems, cause]) from error
    _warn_if_all_eval(subject.model)
    sizes = range(1, subject.batch_size)
    fewest = next((rows for rows in sizes if _trains_on(subject, rows)), subject.batch_size)
    return Survey(buffers, fewest, (*problems, *found))


def _static_problems(subject: Subject) -> list[str]:
    problems = [
        f"{name} is a trainable {dtype_name(p.dtype)} weight, and ExecuTorch trains only float32. "
        "Call model.float(), or freeze it."
        for name, p in subject.parameters.items()
        if p.dtype != torch.float32
    ]
    if not subject.parameters:
        problems.append("Nothing is trainable. Set requires_grad=True on at least one parameter.")
    if isinstance(subject.loss, nn.Module):
        own = set(subject.model.parameters())
        problems += [
            f"The loss has a trainable parameter {name}. Move it into the model, or freeze it."
            for name, p in subject.loss.named_parameters()
            if p.requires_grad and p not in own
        ]
    return problems


def _step(subject: Subject, rows: int) -> torch.Tensor:
    torch.default_generator.manual_seed(0)
    with SharedNoise(None):
        return subject.call(subject.batch(rows))[0]


def _probe(subject: Subject) -> tuple[tuple[str, ...], list[str]]:
    """Take a step twice from the same tensors, and see what changes."""
    with holding(subject, {}, training=True):
        before = {n: (t, t._version, t.detach().clone()) for n, t in subject.tensors().items()}
        loss = _step(subject, subject.batch_size)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            seen = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
            raise Problems(
                [f"The loss is not a float scalar tensor: {seen}. Use reduction='mean'."]
            )
        if not loss.requires_grad:
            raise Problems(
                ["No trainable parameter reaches the loss. Look for a detach or no_grad."]
            )
        problems, changed = [], []
        for name, (tensor, version, value) in before.items():
            now = subject.tensor(name)
            if now.shape != value.shape:
                raise Problems([f"{name} changes its shape in forward. Give it a fixed shape."])
            if now is not tensor or now._version != version or not _same(now, value):
                changed.append(name)
                now.data = value.clone()
        if not loss.isfinite():
            problems.append(f"The loss is {loss.item()} on the example. Export with sound data.")
        elif not torch.allclose(_step(subject, subject.batch_size), loss, rtol=1e-6, atol=0):
            problems.append(
                "The same step gives another loss the second time, so the model has state or "
                "randomness outside its tensors. Keep state in a buffer (register_buffer), and "
                "draw random numbers with torch."
            )
    return tuple(name for name in changed if name not in subject.parameters), problems


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _trains_on(subject: Subject, rows: int) -> bool:
    try:
        with holding(subject, {}, training=True):
            _step(subject, rows)
    except Exception:
        return False
    return True


def _warn_if_all_eval(model: nn.Module) -> None:
    if any(module.training for module in model.modules()):
        return
    for name, module in model.named_modules():
        rate = getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0)
        if getattr(module, "track_running_stats", False) or (isinstance(rate, float) and rate > 0):
            warnings.warn(
                f"The whole model is in eval mode, so {name or 'it'} and its like train without "
                "dropout or BatchNorm updates. Call model.train() before export if you want them.",
                FedetWarning,
                stacklevel=4,
            )
            return
