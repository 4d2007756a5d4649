"""Which operator is behind a mismatch.

The step is compiled again with every operator's operands and results as outputs. PyTorch then
repeats each operator on ExecuTorch's own operands, so that no earlier error is laid to it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fedet.compiler.backend.container import Container
from fedet.compiler.backend.method import Argument, emit_method
from fedet.compiler.capture.recorder import Lowered
from fedet.compiler.capture.trace import Trace
from fedet.compiler.ir.graph import INPUT, Node, flatten, needed, substitute
from fedet.compiler.ir.sizes import Varying
from fedet.compiler.ir.value import Value
from fedet.runtime import bindings

_BYTES = 1 << 28
"""The most that is read back in one run."""


class _KernelError(Exception):
    pass


def first_difference(
    trace: Trace,
    inputs: Mapping[str, np.ndarray],
    rows: int,
    differs: Callable[[np.ndarray, np.ndarray], bool],
    *,
    delegate: bool,
) -> str | None:
    """A sentence on the first operator that fails or ``differs``, given the graph's ``inputs``."""
    live, position = needed(trace.results), trace.graph.sizes.index(rows)
    steps = [s for s in trace.graph.lowered if any(v and v.node.base in live for v in s.results)]
    for group in _groups(steps):
        values = list(dict.fromkeys(value for step in group for value in _values(step, live)))
        try:
            tensors = _run(trace, [value.dense() for value in values], inputs, delegate)
        except _KernelError as error:
            return str(error) or None
        known = dict(zip(values, tensors, strict=True))
        for step in group:
            if _step_differs(step, known, position, differs):
                return (
                    f"{step.layer}: {step.own.op.overloadpacket} is the first operator that "
                    f"differs from PyTorch's. The variant is {step.own.variant}. Build it from "
                    "other operators, or try optimize=False."
                )
    return None


def _values(step: Lowered, live: set[Node] | None = None) -> list[Value]:
    """The operands, and those results that are ``live``."""
    results = [v for v in step.results if v and (live is None or v.node.base in live)]
    return [v for v in flatten((step.call[1:], results)) if isinstance(v, Value)]


def _groups(steps: Sequence[Lowered]) -> Iterator[list[Lowered]]:
    group: list[Lowered] = []
    size = 0
    for step in steps:
        group.append(step)
        size += sum(value.node.nbytes for value in _values(step))
        if size > _BYTES or step is steps[-1]:
            yield group
            group, size = [], 0


def _run(
    trace: Trace, nodes: list[Node], inputs: Mapping[str, np.ndarray], delegate: bool
) -> list[torch.Tensor]:
    given = [node for node in trace.graph.nodes if node.op is INPUT]
    given.sort(
        key=lambda node: node.args[0].startswith(("state ", "noise ", "frozen "))
    )  # The batch first.
    arguments = [Argument(node.args[0], node.shape, node.dtype) for node in given]
    container = Container()
    summary = emit_method(
        container, "probe", arguments, {}, [(trace.graph, nodes)], delegate=delegate
    )
    file = container.to_bytes()
    tensors = [torch.tensor(inputs[n.args[0]]) if n.value is None else n.value for n in given]
    try:
        with bindings.quiet():
            results = bindings.load(file, None).run_method("probe", tensors)
    except RuntimeError as error:
        found = re.search(r"0x\w+: (.*?);.* failed at instruction 0:(\d+)", str(error), re.DOTALL)
        if not found or int(found[2]) not in summary.labels:
            raise _KernelError from error
        layer, operator = summary.labels[int(found[2])]
        raise _KernelError(
            f"{layer}: ExecuTorch's kernel for {operator} refuses its operands ({found[1]:.150}). "
            "Convert them to float32 or int64, and keep every index in range."
        ) from error
    return results


def _step_differs(
    step: Lowered,
    known: Mapping[Value, torch.Tensor],
    position: int,
    differs: Callable[[np.ndarray, np.ndarray], bool],
) -> bool:
    def real(operand: Any) -> Any:
        return known[operand] if isinstance(operand, Value) else operand.values[position]

    if "empty" in step.call.op.__name__:
        return False
    args, kwargs = substitute(step.call[1:], real, Value | Varying)
    try:
        expected = list(flatten(step.call.op(*args, **kwargs)))
    except (RuntimeError, IndexError):
        return False
    return any(
        differs(known[value].double().numpy(), tensor.double().numpy())
        for value, tensor in zip(step.results, expected, strict=True)
        if value is not None and value in known
    )
