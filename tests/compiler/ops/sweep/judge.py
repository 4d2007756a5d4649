"""Whether a compiled operator gives PyTorch's results."""

import contextlib
import enum
import warnings

import torch

from fedet.errors import ExportError
from fedet.runtime.bindings import quiet
from tests.compiler.ops.sweep.values import variations

_TOLERANCES = {torch.float16: 2**-7, torch.bfloat16: 2**-4, torch.float32: 1e-4}
_MARGIN = 4


class Verdict(enum.StrEnum):
    """From best to worst."""

    MATCHES = "matches"
    REFUSED = "refused"
    CAUGHT = "caught"
    """It differs on the sample itself, so the check of an export refuses it."""
    FAILS = "fails"
    """On other values, the program gives an error where PyTorch has a result."""
    SILENT = "silent"
    """On other values, the program gives a wrong number."""
    CRASHES = "crashes"


def judge(case, dtype, *, optimize=True):
    """A verdict on ``case``, and the reason for it."""
    with quiet(), warnings.catch_warnings(action="ignore"):
        try:
            run = case.compile(optimize=optimize)
        except ExportError as error:
            return Verdict.REFUSED, " ".join(str(error).splitlines()[1:2])
        try:
            if found := difference(case, case.operands, run(case.operands)):
                return Verdict.CAUGHT, found
        except RuntimeError as error:
            return Verdict.CAUGHT, str(error)
        wrong, failed, shapes = [], [], [tensor.shape for tensor in case.eager(case.operands)]
        for name, operands in variations(case.operands, dtype, torch.Generator().manual_seed(0)):
            try:
                expected = case.eager(operands)
            except Exception:
                continue
            if [tensor.shape for tensor in expected] != shapes:
                continue
            try:
                if found := difference(case, operands, run(operands), expected):
                    wrong.append(f"{name}: {found}")
            except RuntimeError:
                failed.append(name)
    if wrong:
        return Verdict.SILENT, "; ".join(wrong)
    return (Verdict.FAILS, ", ".join(failed)) if failed else (Verdict.MATCHES, "")


def difference(case, operands, actual, expected=None):
    """The first element that is neither PyTorch's result nor as near the exact one as that is."""
    expected = expected or case.eager(operands)
    outputs = len(expected) - sum(case.trains)
    defined = all(tensor.isfinite().all() for tensor in expected[:outputs])
    exact = None
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        name = f"output {i}" if i < outputs else f"gradient {i - outputs}"
        if (ours.numel(), ours.dtype) != (theirs.numel(), theirs.dtype):
            return f"{name} is {ours.dtype}{list(ours.shape)}"
        ours = ours.reshape(theirs.shape)
        wrong = ~_close(ours, theirs)
        if i >= outputs:  # A step has no use for the gradient of a result that is not finite.
            wrong &= theirs.isfinite() & defined
        if wrong.any() and theirs.is_floating_point():
            exact = exact or _exact(case, operands, expected)
            wrong &= ~_close(ours, exact[0][i], exact[1][i])
            wrong &= theirs.isfinite() | ~exact[0][i].isfinite()  # PyTorch itself overflowed.
        if wrong.any():
            return f"{name} has {ours[wrong][0].item():.7g} for {theirs[wrong][0].item():.7g}"
    return ""


def _close(ours, theirs, slack=0):
    if not ours.is_floating_point():
        return ours == theirs
    limits = torch.finfo(torch.float32 if ours.dtype == torch.float64 else ours.dtype)
    allowed = _TOLERANCES.get(ours.dtype, 1e-6) * _largest(theirs) + limits.tiny + slack
    near = (ours.double() - theirs.double()).abs() <= allowed
    return near | (ours == theirs) | (ours.isnan() & theirs.isnan())


def _exact(case, operands, expected):
    """The results in float64, and for each a few times PyTorch's own rounding error.

    That error is taken at a few multiples of the operands too, which leaves ties and zeros alone.
    """
    exact, slack = expected, [0.0] * len(expected)
    if not operands:
        return exact, slack
    dtype = next((t.dtype for t in operands if t.is_floating_point()), operands[0].dtype)
    for steps in (7, 3, 1, 0):
        moved = [
            t * (1 + steps * torch.finfo(t.dtype).eps) if t.is_floating_point() else t
            for t in operands
        ]
        with contextlib.suppress(Exception):
            rounded = case.eager(moved)
            exact = case.eager([t.double() if t.dtype == dtype else t for t in moved])
            for i, (a, b) in enumerate(zip(rounded, exact, strict=True)):
                slack[i] = max(slack[i], _MARGIN * _largest(a.double() - b.double()))
    return exact, slack


def _largest(tensor):
    return tensor.double().abs().nan_to_num(0, 0).max().item() if tensor.numel() else 0
