"""How one tensor of a trace came from another, so that a loss's scores lead back to an output."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Torch functions by name, since most exist as a method, a function and an operator.
_MOVES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"}
_MOVES |= {"unsqueeze", "permute", "transpose", "swapaxes", "movedim", "moveaxis", "t", "T", "mT"}
_MOVES |= {"getitem", "narrow", "select", "index_select", "chunk", "split", "unbind", "flip"}
_MOVES |= {"roll", "contiguous", "clone", "detach", "float", "double", "to", "type", "type_as"}
_MOVES |= {"cpu", "interpolate", "pad", "expand_as"}
_RISING = {"softmax", "log_softmax", "sigmoid", "logsigmoid", "log_sigmoid", "logit", "tanh"}
_RISING |= {"log", "log1p", "exp", "softplus", "normalize"}
_SHIFTS = {"add", "radd", "sub", "rsub"}
_SCALES = {"mul", "rmul", "div", "truediv", "true_divide"}
_MASKS = {"masked_fill", "clamp", "clamp_min", "clamp_max", "clip", "nan_to_num", "where"}
_SYMMETRIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "where"}
_FOLLOWED = _MOVES | _RISING | _SHIFTS | _SCALES | _MASKS | {"neg"}


@dataclass(eq=False)
class Step:
    """A tensor, and the call that made it if that only moved or adjusted another one's values."""

    tensor: Tensor
    name: str = ""
    call: Callable[[Tensor], Tensor] | None = None
    """Makes the call again, on another first argument."""
    args: tuple[Any, ...] = ()
    parents: dict[int, "Step"] = field(default_factory=dict)
    """Where the values came from, by position in ``args``."""
    options: dict[str, Any] = field(default_factory=dict)


Path = list[tuple[Step, int]]
"""Steps in the order they were taken, each with the position of the argument that is followed."""


class Lineage(TorchFunctionMode):
    """Notes the torch functions that the model and the loss call. ``observe`` sees each first."""

    def __init__(self, observe: Callable[[Any, Any, dict[str, Any]], None]) -> None:
        super().__init__()
        self._observe = observe
        self._steps: dict[int, Step] = {}

    def step_of(self, tensor: Tensor) -> Step:
        return self._steps.setdefault(id(tensor), Step(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._observe(func, args, kwargs)
        result = func(*args, **kwargs)
        name = _name(func)
        parents = {
            i: self.step_of(arg)
            for i, arg in enumerate(args if name in _SYMMETRIC else args[:1])
            if name in _FOLLOWED and isinstance(arg, Tensor) and arg.is_floating_point()
        }
        several = isinstance(result, list | tuple)
        for i, tensor in enumerate(result if several else [result]):
            if isinstance(tensor, Tensor):

                def call(first: Tensor, i: int = i) -> Tensor:
                    again = func(first.clone(), *args[1:], **kwargs)
                    return again[i] if several else again

                operands = (*args, kwargs["other"]) if "other" in kwargs else args
                self._steps[id(tensor)] = Step(tensor, name, call, operands, parents, kwargs)
        return result


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    name = (func.__self__.__name__ if name == "__get__" else name).strip("_")
    return name[1:] if name in ("iadd", "isub", "imul", "idiv", "itruediv") else name


def paths(step: Step, roots: Collection[Step]) -> dict[Step, Path]:
    """For each of ``roots`` that ``step`` comes from, the way from there to ``step``."""
    found, seen, pending = {}, set(), [(step, Path())]
    while pending:
        step, path = pending.pop()
        if step in roots:
            found[step] = path
        elif step not in seen:
            seen.add(step)
            pending += [(parent, [(step, i), *path]) for i, parent in step.parents.items()]
    return found


def ranked_alike(step: Step) -> Iterator[Step]:
    """The tensors before ``step`` that rank the classes as it does, such as a softmax's input."""
    while step.parents and step.name in _MOVES | _RISING:
        step = step.parents[0]
        yield step


def rearranged(scores: Tensor, path: Path) -> Tensor:
    """``scores`` moved as ``path`` moves them, and negated where it reverses their order."""
    for step, position in path:
        scores = _again(step, scores) if step.name in _MOVES else _signed(scores, step, position)
    return scores


def unadjusted(scores: Tensor, path: Path, *, are_logits: bool) -> Tensor:
    """``scores`` taken along ``path``, less its masks, its weights and its shifts of logits.

    This keeps the scale, on which a binary prediction has its threshold.
    """
    for i, (step, position) in enumerate(path):
        is_logit = are_logits or any(later.name == "sigmoid" for later, _ in path[i:])
        by_number = position == 0 and not any(isinstance(a, Tensor) for a in step.args[1:])
        is_rescaling = by_number and not is_logit and step.name in _SHIFTS | _SCALES
        if is_rescaling or step.name in _MOVES | _RISING:
            scores = _again(step, scores)
        else:
            scores = _signed(scores, step, position)
    return scores


def _again(step: Step, scores: Tensor) -> Tensor:
    assert step.call is not None
    return step.call(scores)


def _signed(scores: Tensor, step: Step, position: int) -> Tensor:
    scores = scores.expand_as(step.tensor)
    if (step.name, position) in (("neg", 0), ("sub", 1), ("rsub", 0)):
        return -scores
    if step.name not in _SCALES:
        return scores
    factor = step.args[1 - position]
    if isinstance(factor, Tensor):
        return torch.where(factor < 0, -scores, scores)
    return -scores if factor < 0 else scores
