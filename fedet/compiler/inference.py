"""`export_inference`: the model's eval mode alone, as a file for any ExecuTorch runtime."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedet.checks import flag
from fedet.compiler.backend.container import Container
from fedet.compiler.backend.freezing import freeze
from fedet.compiler.backend.method import Argument, emit_method
from fedet.compiler.batching import fewest_rows
from fedet.compiler.capture.trace import Trace, trace_all
from fedet.compiler.check import differences, nudged, sizes_to_check
from fedet.compiler.dry_run import dry_run_inference
from fedet.compiler.dtypes import settle_dtypes
from fedet.compiler.eager import Arrays, run_eager
from fedet.compiler.ir.sizes import number
from fedet.compiler.ops.inference import INFERENCE_RULES
from fedet.compiler.problems import Problems, abridged
from fedet.compiler.task import InferenceTask, Task
from fedet.data.names import Names
from fedet.errors import FedetWarning
from fedet.runtime import bindings
from fedet.storage import write_atomic

_METHOD = "forward"


@dataclass(frozen=True)
class InferenceProgram:
    """A plain .pte file with one method, ``forward``. Get one from `fedet.export_inference`."""

    _pte: bytes = field(repr=False)
    inputs: tuple[str, ...]
    """The names of the tensors that ``forward`` takes, in order."""
    outputs: tuple[str, ...]
    """The key or position in the model's output of each tensor that ``forward`` returns."""
    names: Names
    """If the example was a table, its columns and classes in the order that the model has."""

    def to_bytes(self) -> bytes:
        """The contents of the .pte file."""
        return self._pte

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the .pte file atomically."""
        write_atomic(Path(path), self._pte)


def export_inference(model: torch.nn.Module, x: Any, *, optimize: bool = True) -> InferenceProgram:
    """Compile ``model(x)`` in eval mode for ExecuTorch's own runtime, and check it against eager.

    The file holds the weights that the model has now. The model is left as it was found.

    Args:
        model: Any model that `fedet.export` takes. It need not have trainable parameters.
        x: An example input, as for `fedet.export`. Its length is the largest batch.
        optimize: Whether to run on XNNPACK. Without it the program has no delegate, and is slow.

    Raises:
        ExportError: The model cannot run on ExecuTorch. It lists each cause that was found.

    >>> import torch, fedet
    >>> app = fedet.export_inference(torch.nn.Linear(4, 3), torch.randn(8, 4))
    >>> app.inputs, app.outputs
    (('x',), ('0',))
    """
    task = InferenceTask(model, x)
    task.optimize = flag("optimize", optimize)
    settle_dtypes(task)
    dry_run_inference(task)
    fewest = fewest_rows(task, training=False)
    sizes = range(fewest, task.batch_size + 1)
    program, mismatches = _build(task, [sizes])
    if list(mismatches) == [1] and len(sizes) > 1:  # A symbolic trace assumes more than one row.
        program, mismatches = _build(task, [sizes[1:], sizes[:1]])
    if mismatches:
        raise Problems(abridged(next(iter(mismatches.values()))))
    if fewest > 1:
        message = f"The model fails in PyTorch on fewer than {fewest} rows. Give it no fewer."
        warnings.warn(message, FedetWarning, stacklevel=2)
    return program


def _build(task: Task, parts: Sequence[range]) -> tuple[InferenceProgram, dict[int, list[str]]]:
    """The program for these batch sizes, and how it differs from eager at some of them."""
    rules = INFERENCE_RULES if task.optimize else None
    traces = [t for part in parts for t in trace_all(task, part, (), training=False, rules=rules)]
    program = _assemble(task, traces)
    return program, {
        rows: [f"With {rows} rows, {text}." for text in found]
        for rows in sizes_to_check(trace.graph.sizes for trace in traces)
        if (found := _mismatches(task, program, rows))
    }


def _assemble(task: Task, traces: Sequence[Trace]) -> InferenceProgram:
    if not traces[0].outputs:
        raise Problems(["The model returns no tensor in eval mode."])
    if len({tuple(trace.outputs) for trace in traces}) > 1:
        raise Problems(["The model's outputs change with the batch size. Fix them."])
    if any(trace.draws_noise for trace in traces):
        reason = "The model draws random numbers in eval mode, which a plain .pte cannot do."
        raise Problems([f"{reason} Draw only if self.training, or pass the noise in as an input."])
    rows = number(sorted(size for trace in traces for size in trace.graph.sizes))
    arguments = [Argument(s.name, s.shape_for(rows), getattr(torch, s.dtype)) for s in task.inputs]
    branches = [(trace.graph, list(trace.outputs.values())) for trace in traces]
    for graph, outputs in branches if task.optimize else ():
        freeze(graph, outputs)
    container = Container()
    emit_method(container, _METHOD, arguments, {}, branches, delegate=task.optimize)
    labels = tuple(traces[0].outputs)
    return InferenceProgram(container.to_bytes(), tuple(task.example), labels, task.names)


def _mismatches(task: Task, program: InferenceProgram, rows: int) -> list[str]:
    """What differs between the file's outputs and eager PyTorch's."""

    def eager(weights: Arrays) -> Arrays:
        return dict(list(run_eager(task, weights, rows, None, training=False).items())[1:])

    def again(amount: float) -> Arrays:
        weights = {name: tensor.detach().numpy() for name, tensor in task.tensors().items()}
        return eager(nudged(weights, amount, rng))

    rng, expected = np.random.default_rng(0), eager({})
    batch = [tensor.numpy() for tensor in task.batch(rows)]
    try:
        with bindings.thread_pool(), bindings.quiet():
            module = bindings.load(program.to_bytes(), None)
            results = [np.asarray(result).copy() for result in module.run_method(_METHOD, batch)]
    except RuntimeError as error:
        return [f"ExecuTorch cannot run the program ({error})"]
    if len(results) != len(expected):
        return ["the model has another number of outputs"]
    return differences(dict(zip(expected, results, strict=True)), expected, again)
