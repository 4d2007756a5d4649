"""What running the model eagerly tells before any tracing: its state, and what rules it out."""

import itertools
import random
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fedet.compiler.batching import Batching, find_batching
from fedet.compiler.capture.layers import Layers, backward_nodes
from fedet.compiler.eager import failure, seeded_loss, with_state
from fedet.compiler.precision import is_encoded
from fedet.compiler.problems import Problems, abridged
from fedet.compiler.task import Task, dtype_name
from fedet.compiler.wrappers import opacus_problems
from fedet.errors import FedetWarning
from fedet.program.manifest import Rounding


@dataclass(frozen=True)
class DryRun:
    buffers: tuple[str, ...]
    """The tensors, other than trainable ones, that a training step changes."""
    batching: Batching
    problems: tuple[str, ...]
    accuracy: bool = False
    """Whether evaluation counts accuracy, which is known once the model has been traced."""
    pooled: bool = False
    """Whether evaluation works its loss out from sums over all batches."""
    rounding: Rounding | None = None


def dry_run(task: Task) -> DryRun:
    """Raises `Problems` if there is no point in tracing; else returns any beside the facts."""
    problems = _static_problems(task)
    if fatal := unreadable_tensors(task) + opacus_problems(task.parts()):
        raise Problems([*problems, *fatal])
    try:
        run_plainly(task, training=True)
        buffers, found = _probe(task)
    except Problems as error:
        raise Problems(problems + error.problems) from error.__cause__
    except Exception as error:
        cause = f"PyTorch runs the example once, but export's further runs fail with {error!r}."
        raise Problems([*problems, cause]) from error
    _warn_if_all_eval(task.model)
    return DryRun(buffers, find_batching(task), (*problems, *found))


def dry_run_inference(task: Task) -> None:
    """Raises `Problems` unless the model's eval mode is a function of its inputs alone."""
    if unreadable := unreadable_tensors(task):
        raise Problems(unreadable)
    find_autograd_in_eval(task)
    run_plainly(task, training=False)
    with with_state(task, {}, training=False):
        calls = []
        for _ in range(2):
            torch.default_generator.manual_seed(0)
            calls.append(task.call(task.batch(task.batch_size))[1].values())
    if not all(map(_same, *calls)):
        reason = "A second call in eval mode gives other outputs, and a program keeps no state."
        raise Problems([f"{reason} Pass the state or the noise in as an input."])


def find_autograd_in_eval(task: Task) -> None:
    """Leave autograd on in eval mode if the model or the loss needs it, as a penalty does."""
    sizes = [] if unreadable_tensors(task) else [1, task.batch_size]  # One row is quicker.
    for rows, is_on in itertools.product(sizes, (False, True)):
        task.autograd_in_eval = is_on
        if not failure(task, task.batch(rows)):
            return
    task.autograd_in_eval = False


def unreadable_tensors(task: Task) -> list[str]:
    """Problems with tensors whose values a program cannot hold."""
    tensors = task.tensors()
    if any(tensor.is_meta for tensor in tensors.values()):
        return ["The model has tensors on the meta device, with no values. Load all its weights."]
    if any(not tensor.is_cpu for tensor in tensors.values()):
        return ["The model is not on the CPU. Call model.cpu()."]
    if any(map(nn.parameter.is_lazy, tensors.values())):
        return ["The model has lazy parameters. Call it once before export."]
    problems = []
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided:
            problems.append(f"{name} is sparse, and ExecuTorch's tensors are not. Use to_dense().")
        elif tensor.is_quantized:
            problems.append(f"{name} is a quantised tensor of torch.ao. Use dequantize().")
        elif tensor.is_inference():
            problems.append(
                f"{name} was made under torch.inference_mode, so autograd cannot train it. Freeze "
                "it, or export a copy.deepcopy of the model."
            )
        elif is_encoded(tensor):
            problems.append(
                f"{name} is a trainable {type(tensor).__name__}, and ExecuTorch trains only plain "
                "float32. Freeze it, or export the model with plain tensors."
            )
    return abridged(problems)


def run_plainly(task: Task, *, training: bool) -> None:
    """Run the example as the user would, and pass on what PyTorch raises or warns of."""
    layers = Layers(task.model)
    with (
        with_state(task, {}, training=training),
        warnings.catch_warnings(record=True, action="always") as caught,
        layers.watching(),
    ):
        try:
            loss = task.call(task.batch(task.batch_size))[0]
            if training:
                _check_loss(loss)
                layers.follow_backward(loss)
                torch.autograd.grad(loss, [*task.parameters.values()], allow_unused=True)
        except Problems:
            raise
        except Exception as error:
            cause = f"{layers.current} fails on the example in PyTorch itself: {error!r}"
            raise Problems([cause]) from error
    for said in {(str(said.message), said.category): said for said in caught}.values():
        warnings.warn_explicit(said.message, said.category, said.filename, said.lineno)


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        seen = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise Problems([f"The loss is not a float scalar tensor: {seen}. Use reduction='mean'."])
    if not loss.requires_grad:
        raise Problems(["No trainable parameter reaches the loss. Look for a detach or no_grad."])
    if any(node.name() == "CheckpointFunctionBackward" for node in backward_nodes(loss)):
        reason = "A layer is checkpointed with use_reentrant=True, which hides its gradients"
        raise Problems([f"{reason} from export. Pass use_reentrant=False."])


def _static_problems(task: Task) -> list[str]:
    problems = abridged(
        [
            f"{name} is a trainable {dtype_name(p.dtype)} weight, and ExecuTorch trains only "
            "float32. Call model.float(), or freeze it."
            for name, p in task.parameters.items()
            if p.dtype != torch.float32
        ]
    )
    problems += abridged(
        [
            f"{name} has a hook that runs once its gradient is in .grad, which a program does not "
            "have. Change the gradient with register_hook, or remove the hook."
            for name, p in task.parameters.items()
            if p._post_accumulate_grad_hooks
        ]
    )
    if not task.parameters:
        problems.append("Nothing is trainable. Set requires_grad=True on at least one parameter.")
    if isinstance(task.loss, nn.Module):
        own = set(task.model.parameters())
        problems += [
            f"The loss has a trainable parameter {name}. Move it into the model, or freeze it."
            for name, p in task.loss.named_parameters()
            if p.requires_grad and p not in own
        ]
    return problems


def _probe(task: Task) -> tuple[tuple[str, ...], list[str]]:
    """Take a step twice from the same tensors, and see what changes."""
    values = {name: tensor.data for name, tensor in task.tensors().items()}
    with with_state(task, {}, training=True):
        before = {n: (t, t._version, values[n]) for n, t in task.tensors().items()}
        outside = _outside_state(task)
        loss = seeded_loss(task, task.batch(task.batch_size))
        problems, changed = [], []
        for name, (tensor, version, value) in before.items():
            now = task.tensor(name)
            if now.shape != value.shape:
                raise Problems([f"{name} changes its shape in forward. Give it a fixed shape."])
            if now is not tensor or now._version != version or not _same(now, value):
                changed.append(name)
                now.data = value.clone()
        if not loss.isfinite():
            problems.append(f"The loss is {loss.item()} on the example. Export with sound data.")
        else:
            problems += _hidden_state(task, loss, outside)
    return tuple(name for name in changed if name not in task.parameters), problems


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _outside_state(task: Task) -> dict[Any, Any]:
    """What a step may change that is no tensor of the model: generators, and modules' numbers."""
    state: dict[Any, Any] = {
        "Python's random": random.getstate(),
        "NumPy's random": str([np.asarray(part).tolist() for part in np.random.get_state()]),
    }
    for module in task.modules():
        state |= {(module, k): v for k, v in vars(module).items() if type(v) in (int, float)}
    return state


def _hidden_state(task: Task, loss: torch.Tensor, before: dict[Any, Any]) -> list[str]:
    """Problems with state that a trace would freeze. ``before`` is from before the first step."""

    def repeats() -> bool:
        return torch.allclose(seeded_loss(task, task.batch(task.batch_size)), loss, 1e-6, 0)

    changed = {k: now for k, now in _outside_state(task).items() if now != before.get(k, now)}
    if generators := [key for key in changed if isinstance(key, str)]:
        return [f"forward uses {generators[0]}, which export would freeze. Draw with torch.rand."]
    if repeats():
        for (module, name), now in changed.items():  # A counter may only matter much later.
            if getattr(module, name) != now:
                setattr(module, name, now + (now - before[module, name]) * 1_000_000)
        if not changed or repeats():
            return []
    names = ", ".join(f"{type(module).__name__}.{name}" for module, name in changed)
    return [
        "The same step gives another loss later, so there is state or randomness outside the "
        f"model's tensors{f' ({names})' if names else ''}. Keep state in a buffer of the model "
        "(register_buffer), and draw random numbers with torch."
    ]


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
                stacklevel=5,
            )
            return
