"""Rules for weights that never change, which XNNPACK's own layers pack once, at load.

An inference program tries these in place of the usual rules, and each falls back to its usual one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fedet.compiler.ir.graph import aten
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.native import is_activation, is_weight
from fedet.compiler.ops.recurrent import recurrent
from fedet.compiler.ops.reductions import LONG
from fedet.compiler.ops.registry import RULES, Result


def _is_linear(x: Value, weight: Value) -> bool:
    is_layer = is_activation(x) and is_weight(weight) and 0 not in weight.shape
    return is_layer and 1 < weight.shape[0] <= LONG  # The usual rule sums longer ones in blocks.


def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    stored = Value.of(weight.transpose().dense()).transpose()  # As nn.Linear keeps it.
    op = aten.mm.default if bias is None else aten.addmm.default
    args = [value.dense() for value in (bias, x, stored) if value is not None]
    return Value.of(x.graph.add(op, args, (x.shape[0], weight.shape[1]), x.dtype))


def _mm(out: Result, a: Value, b: Value) -> Any:
    if _is_linear(a, b):
        return _linear(a, b)
    if _is_linear(b.transpose(), a.transpose()):
        return _linear(b.transpose(), a.transpose()).transpose()
    return RULES[out.op](out, a, b)


def _addmm(out: Result, bias: Value, a: Value, b: Value, **scales: Any) -> Any:
    if _is_linear(a, b) and is_weight(bias) and bias.shape == b.shape[1:] and not scales:
        return _linear(a, b, bias)
    return RULES[out.op](out, bias, a, b, **scales)


def _direction(
    kind: Any, x: Tensor, first: list[Tensor], weights: Sequence[Tensor], biased: bool, back: bool
) -> tuple[Tensor, list[Tensor]]:
    """One pass of a recurrent layer over (steps, features, batch).

    Each gate is a layer of its own. Nothing is sliced then, and a step is one call of XNNPACK.
    """
    count = {torch.lstm: 4, torch.gru: 3}.get(kind, 1)
    gates = [w.chunk(count) for w in weights[: 4 if biased else 2]]
    input_side, hidden_side = (list(zip(*gates[side::2], strict=True)) for side in (0, 1))
    steps, state, outputs = x.transpose(1, 2).contiguous(), [part.T for part in first], {}
    for t in range(len(steps))[:: -1 if back else 1]:
        a = [linear(steps[t], *layer) for layer in input_side]
        b = [linear(state[0], *layer) for layer in hidden_side]
        if kind is torch.lstm:
            i, f, g, o = map(torch.add, a, b)
            cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
            hidden = o.sigmoid() * cell.tanh()
            state = [linear(hidden, weights[-1]) if len(weights) % 2 else hidden, cell]
        elif kind is torch.gru:
            new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
            state = [(state[0] - new) * (a[1] + b[1]).sigmoid() + new]
        else:
            state = [(a[0] + b[0]).tanh() if kind is torch.rnn_tanh else (a[0] + b[0]).relu()]
        outputs[t] = state[0]
    stacked = torch.stack([outputs[t] for t in sorted(outputs)])
    return stacked.transpose(1, 2), [part.T for part in state]


_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
INFERENCE_RULES: dict[Any, Any] = {
    **dict.fromkeys(_RECURRENT, partial(recurrent, direction=_direction)),
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
}
