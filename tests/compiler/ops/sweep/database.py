"""The samples of ``op_db`` that are in scope: real, dense, not random, and of a fixed shape."""

import random
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedet.compiler.eager import SharedNoise
from tests.compiler.ops.sweep.case import Case
from tests.compiler.ops.sweep.values import draw

OPERATORS = {info.full_name: info for info in op_db if not info.name.startswith("_unsafe")}
_LARGEST = 20_000


class _Randomness(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **kwargs or {})


def cases(name, dtype, count, seed=0):
    """Up to ``count`` samples of an operator, chosen by ``seed``."""
    info = OPERATORS[name]
    if dtype not in info.supported_dtypes("cpu") or "empty" in name:  # Its values are arbitrary.
        return []
    trains = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    trains = trains and dtype.is_floating_point
    found = []
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=trains, set_seed=False))
        random.Random(seed).shuffle(samples)
        # A single number tells the least, so those samples come last.
        samples.sort(key=lambda s: isinstance(s.input, torch.Tensor) and s.input.numel() == 1)
        for sample in samples[: 8 * count]:
            args = (sample.input, *sample.args)
            tensors = [t for t in tree_leaves((args, sample.kwargs)) if torch.is_tensor(t)]
            if len(found) < count and all(map(_is_plain, tensors)):
                case = Case(
                    _stably(info.op) if name.endswith("sort") else info.op, args, sample.kwargs
                )
                found += [case] if _is_in_scope(case) else []
    return found


def _stably(sort):
    """PyTorch leaves the order of ties open. This is the order that export checks against."""

    def call(*args, **kwargs):
        with SharedNoise(None):
            return sort(*args, **kwargs)

    return call


def _is_plain(tensor):
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return False
    return not tensor.is_complex() and 0 < tensor.numel() <= _LARGEST


def _is_in_scope(case):
    if not all(tensor.isfinite().all() for tensor in case.operands):
        return False
    try:
        with _Randomness() as randomness:
            outputs = case.call([tensor.clone() for tensor in case.operands])
        if randomness.seen or not outputs or not all(map(_is_plain, outputs)):
            return False
        case.eager(case.operands)
    except Exception:
        return False
    for kind in ("zero", "constant"):
        try:
            others = case.call([draw(kind, tensor, None) for tensor in case.operands])
        except Exception:
            continue
        if [tensor.shape for tensor in others] != [tensor.shape for tensor in outputs]:
            return False
    return True
