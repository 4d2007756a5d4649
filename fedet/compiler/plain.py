"""Export's last check: two steps of the plain PyTorch loop, on the user's own objects.

The other checks run the model through `Task`, as the capture does, so a fault in that set-up would
be on both sides of them. Nothing here reads the model or calls it through that code.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedet.compiler import precision, wrappers
from fedet.compiler.check import differences, nudged
from fedet.compiler.eager import Arrays, SharedNoise, shake
from fedet.data.source import leaves, map_leaves
from fedet.program import Program
from fedet.program.manifest import EVALUATE
from fedet.runtime.bindings import quiet
from fedet.runtime.session import Session, draw

_STEPS, _ATTEMPTS = ("first", "second"), 3
_TOLERANCE = 1e-3
"""Rounding adds up over steps. Single steps have passed a finer check by now."""
_STRIDE = 1e-4
"""The most that a step moves a weight, so that no model diverges."""
_WAY_OUT = (
    "Export has not captured the model as PyTorch runs it. Look for state outside its parameters "
    "and buffers, such as an attribute that forward or eval() changes."
)


class PlainLoop:
    """Make it before anything else has run the model, since it notes how the model was given."""

    def __init__(self, model: nn.Module, loss: Callable[..., Tensor]) -> None:
        self._model, self._loss = model, loss
        roots = {"": model, "the loss.": loss}
        self._modules = {
            f"{prefix}{name}.".replace("..", ".").lstrip("."): module
            for prefix, root in roots.items()
            if isinstance(root, nn.Module)
            for name, module in root.named_modules()
        }
        self._given = self._fingerprint()

    def problems(
        self,
        program: Program,
        batch: tuple[Any, Any],
        rounded: Mapping[str, tuple[Tensor, Tensor]],
        tidy: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> list[str]:
        """How ``program`` differs from the loop on ``batch``.

        Args:
            rounded: The int8 values and the scale of each weight that export has quantised.
            tidy: Undoes what a run did to the user's objects, once its results have been read.
        """
        self._rounded, self._tidy, self._rng = rounded, tidy, np.random.default_rng(0)
        session = Session(program, program.manifest)
        exported = session.snapshot()
        state: Arrays = {}  # At first each side has its own.
        for _ in range(_ATTEMPTS):  # As in the other checks, a difference must outlast nudges.
            if not (found := self._compare(session, batch, state, exported)):
                break
            session.restore(state := nudged(exported, 1e-3, self._rng))
        now = self._fingerprint()
        found += [
            f"{key} is not as it was given" for key in now if now[key] != self._given.get(key)
        ]
        return [f"After two steps of the plain loop, {found[0]}.", _WAY_OUT] if found else []

    def _compare(self, session: Session, batch: Any, state: Arrays, exported: Arrays) -> list[str]:
        manifest = session.manifest
        arrays = [t.numpy() for t in (leaves(batch[0], "x") | leaves(batch[1], "y")).values()]
        rows = next(len(a) for spec, a in zip(manifest.inputs, arrays, strict=True) if spec.batched)
        draws = (*(manifest.noise for _ in _STEPS), manifest.eval_noise)
        noise = [draw(specs, manifest.position(arrays, rows), self._rng) for specs in draws]

        def loop(off_by: float = 0) -> Arrays:
            # PyTorch's fused kernels draw random numbers in an order of their own.
            kernels = torch.backends.mkldnn.flags(enabled=not any(noise))
            with self._tidy(), self._on_copies(state, off_by), kernels:
                return self._train(batch, noise, off_by, exported)

        try:
            expected = loop()
        except Exception as error:
            return [f"PyTorch fails with {error!r:.200}"]
        with quiet(), np.errstate(all="ignore"):
            actual = _train_program(session, arrays, noise)
        if missing := [name for name in expected if name not in actual]:
            return [f"{missing[0]} is missing from the program"]
        if extra := [name for name in actual if name not in expected]:
            return [f"{extra[0]} is in the program alone"]
        return differences(actual, expected, loop, _TOLERANCE)

    def _train(self, batch: Any, noise: list[Any], off_by: float, exported: Arrays) -> Arrays:
        model, results = self._model, {}
        parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

        def loss_with(numbers: list[np.ndarray]) -> Tensor:
            x, y = (map_leaves(lambda _, t: t.clone(), side, "") for side in batch)
            x = map_leaves(lambda _, t: shake(t, off_by, self._rng), x, "") if off_by else x
            with SharedNoise(numbers):
                return self._loss(_call(model, x), y)

        for step, numbers in zip(_STEPS, noise, strict=False):
            for parameter in parameters.values():
                parameter.grad = None
            loss = loss_with(numbers)
            loss.backward(inputs=[*parameters.values()])
            gradients = {
                name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                for name, p in parameters.items()
            }
            results[f"the {step} loss"] = loss.detach()
            rate = _rate({name: gradient.numpy() for name, gradient in gradients.items()})
            for name, parameter in parameters.items():
                parameter.data -= rate * gradients[name]
        results |= {f"the gradient of {name}": gradient for name, gradient in gradients.items()}
        for name, now in [*model.named_buffers(), *model.named_parameters()]:
            has_moved = name in buffers and not torch.allclose(now, buffers[name], 0, 0, True)
            if name not in parameters and (has_moved or name in exported):
                results[f"buffer {name}"] = now.detach().clone()
        model.eval()
        try:
            with torch.no_grad():
                results["the loss in eval mode"] = loss_with(noise[-1])
        except RuntimeError:  # It takes gradients itself.
            results["the loss in eval mode"] = loss_with(noise[-1]).detach()
        return {name: tensor.numpy() for name, tensor in results.items()}

    @contextlib.contextmanager
    def _on_copies(self, state: Arrays, off_by: float) -> Iterator[None]:
        """Let the model hold float32 copies of its tensors, or ``state``, and call it directly."""
        copies: dict[int, Tensor] = {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            tensors = list(self._tensors())
            widen = any(tensor.dtype in precision.HALF for *_, tensor in tensors)
            for key, module, name, tensor in tensors:
                if id(tensor) not in copies:
                    copy = torch.tensor(state[key]) if key in state else self._copy(key, tensor)
                    is_weight = isinstance(tensor, nn.Parameter)
                    copy = shake(copy, off_by, self._rng) if off_by and is_weight else copy
                    if precision.is_encoded(tensor) or tensor.is_inference():
                        copies[id(tensor)] = nn.Parameter(copy, False) if is_weight else copy
                    else:  # A closure may hold the tensor itself.
                        stack.callback(setattr, tensor, "grad", tensor.grad)
                        stack.callback(setattr, tensor, "data", tensor.data)
                        tensor.data, copies[id(tensor)] = copy, tensor
                stack.callback(setattr, module, name, tensor)
                setattr(module, name, copies[id(tensor)])
            wrappers.bypass(self._modules.values())
            stack.enter_context(precision.FullPrecision(widen=widen))
            yield

    def _copy(self, key: str, tensor: Tensor) -> Tensor:
        if key in self._rounded:
            return torch.mul(*self._rounded[key])
        plain = tensor.dequantize() if precision.is_encoded(tensor) else tensor.detach()
        return plain.to(torch.float32 if plain.dtype in precision.HALF else plain.dtype, copy=True)

    def _tensors(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        options: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
        for prefix, module in self._modules.items():
            for name, t in (*module.named_parameters(**options), *module.named_buffers(**options)):
                yield prefix + name, module, name, t

    def _fingerprint(self) -> dict[str, Any]:
        """Each module's mode and other plain attributes, and a sum of each tensor."""
        found: dict[str, Any] = {
            prefix + name: repr(value)
            for prefix, module in self._modules.items()
            for name, value in vars(module).items()
            if type(value) in (bool, int, float, str)
        }
        for key, *_, tensor in self._tensors():
            with contextlib.suppress(Exception):  # Export will say why it has no values.
                found[key] = tensor.requires_grad, repr(tensor.detach().sum().item())
        return found


def _call(model: nn.Module, x: Any) -> Any:
    """A tuple or a dict holds the arguments, unless the model takes it whole."""
    args, kwargs = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
    try:
        inspect.signature(wrappers.unwrapped(model).forward).bind(*args, **kwargs)
    except TypeError:
        return model(x)
    return model(*args, **kwargs)


def _rate(gradients: Arrays) -> float:
    return _STRIDE / max(1.0, *(float(np.abs(g).max(initial=0)) for g in gradients.values()))


def _train_program(session: Session, batch: list[np.ndarray], noise: list[Any]) -> Arrays:
    results = {}
    for step, numbers in zip(_STEPS, noise, strict=False):
        results[f"the {step} loss"] = session.forward_backward(batch, numbers)[0].copy()
        rate = _rate(gradients := session.gradients())
        for name, gradient in gradients.items():
            session.state[name] -= rate * gradient
    results |= {f"the gradient of {name}": gradient for name, gradient in gradients.items()}
    results |= {f"buffer {name}": buffer for name, buffer in session.buffers().items()}
    return results | {"the loss in eval mode": session.infer(EVALUATE, batch, noise[-1])[0]}
