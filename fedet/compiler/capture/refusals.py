"""The words of a refusal: which call it is about, why, and the way round."""

import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fedet

READS_DATA = (
    "turns a tensor's value into a Python value, so the computation depends on the data",
    "Keep it a tensor, and use torch.where in place of `if`",
)
SHAPE_FROM_DATA = (
    "gives a shape that depends on the data",
    "Keep the shape fixed, and multiply by a mask or use torch.where",
)
NO_KERNEL = "has no ExecuTorch kernel", "Build it from other operators, or move it out of the model"

_WAYS_ROUND = {
    ("bincount",): "Give minlength, as the number of bins",
    ("histc", "histogram"): "Use bucketize, then bincount with minlength",
    ("unique",): "For labels, use bincount with minlength",
    ("repeat_interleave",): "Give output_size, or a plain number of repeats",
    ("kthvalue", "mode"): "Take it from the result of sort",
    ("erfc",): "Use 1 - erf(x), if the tail does not matter",
    ("fft",): "Multiply by fixed cosine and sine matrices, or transform the data beforehand",
    ("svd", "eig", "eigh"): "Use a fixed number of power iterations, or the Frobenius norm",
    ("inv", "solve", "cholesky"): "Factor a fixed matrix beforehand, and keep it in a buffer",
}


class Call(NamedTuple):
    """An ATen operator with its arguments."""

    op: Any
    args: Any
    kwargs: dict[str, Any]

    @property
    def variant(self) -> str:
        """The overload, dtypes and options: ``aten.sort.stable(float32, stable=True)``."""
        names = (argument.name for argument in self.op._schema.arguments)
        parts = [
            _describe(value) if isinstance(value, torch.Tensor) else f"{name}={_describe(value)}"
            for name, value in [*zip(names, self.args, strict=False), *self.kwargs.items()]
            if value is not None
        ]
        return f"{self.op}({', '.join(parts)})"


def _describe(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value[:4]))}{', ...' * (len(value) > 4)}]"
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return "<by batch size>"
    return repr(getattr(value, "dtype", value)).removeprefix("torch.")


def explain(layer: str, calls: list[Call], reason: tuple[str, str], place: str) -> str:
    """A problem with the model's own call, the first of ``calls``, which came to the last."""
    (why, way), name = reason, calls[-1].op.overloadpacket.__name__
    fitting = (w for keys, w in _WAYS_ROUND.items() for key in keys if f"_{key}_" in f"_{name}_")
    return (
        f"{layer}: {calls[0].op.overloadpacket} {why}. The variant is {calls[0].variant}. "
        f"{next(fitting, way)}.{place}"
    )


def users_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line, within the model or the loss, that is neither PyTorch's nor fedet's."""
    ours, theirs, found = str(Path(fedet.__file__).parent), str(Path(torch.__file__).parent), None
    for frame in frames:
        if frame.name == "_run" and frame.filename.startswith(ours):
            found = ""
        elif found is not None and not frame.filename.startswith((ours, theirs, "<frozen")):
            found = f" See {Path(frame.filename).name}, line {frame.lineno}."
    return found or ""
