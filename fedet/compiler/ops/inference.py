"""Rules for weights that never change, which XNNPACK's own layers pack once, at load.

An inference program tries these in place of the usual rules, and each falls back to its usual one.
Images keep their channels last, as XNNPACK wants them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fedet.compiler.ir.graph import CONVOLUTION, MAX_POOL, aten
from fedet.compiler.ir.sizes import is_static
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.recurrent import recurrent
from fedet.compiler.ops.reductions import LONG
from fedet.compiler.ops.registry import RULES, Result
from fedet.compiler.ops.windows import per_axis

_CHANNELS_LAST = (0, 2, 3, 1)


def _is_weight(value: Value) -> bool:
    return value.node.known and is_static(value.shape)


def _is_activation(x: Value) -> bool:
    return x.dtype == torch.float32 and not x.node.known and 0 not in x.shape


def _is_linear(x: Value, weight: Value) -> bool:
    is_layer = _is_activation(x) and _is_weight(weight) and 0 not in weight.shape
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
    if _is_linear(a, b) and _is_weight(bias) and bias.shape == b.shape[1:] and not scales:
        return _linear(a, b, bias)
    return RULES[out.op](out, bias, a, b, **scales)


def _as_image(x: Value) -> Value:
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], 1, x.shape[2])


def _in_2d(option: Sequence[int] | int, rank: int, neutral: int) -> list[int]:
    return [neutral] * (2 - rank) + per_axis(option, rank)


def _layer(out: Result, op: str, x: Value, *args: Any) -> Value:
    rows, channels, *space = out.shape
    shape = (rows, *_in_2d(space, len(space), 1), channels)
    node = x.graph.add(op, (_as_image(x).dense(_CHANNELS_LAST), *args), shape, x.dtype)
    return Value.of(node, _CHANNELS_LAST).reshape(*out.shape)


def _convolution(out: Result, x: Value, weight: Value, bias: Value | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = options
    rank, is_fixed = x.ndim - 2, _is_weight(weight) and (bias is None or _is_weight(bias))
    is_plain = rank <= 2 and max(output_padding) < min(stride) and is_static(x.shape[1:])
    if not (is_fixed and is_plain and _is_activation(x)):
        return RULES[out.op](out, x, weight, bias, *options)
    window = _in_2d(stride, rank, 1), _in_2d(padding, rank, 0), _in_2d(dilation, rank, 1)
    extra = _in_2d(output_padding, rank, 0) if transposed else None
    if transposed:  # PyTorch keeps its input channels first.
        inputs, outputs, *size = weight.shape
        weight = weight.reshape(groups, inputs // groups, outputs, *size).transpose(1, 2)
        weight = weight.reshape(groups * outputs, inputs // groups, *size)
    kernel = _as_image(weight).dense(_CHANNELS_LAST)
    return _layer(out, CONVOLUTION, x, kernel, bias and bias.dense(), *window, groups, extra)


def _max_pool(out: Result, x: Value, *options: Any) -> tuple[Value, Value]:
    peaks, indices = RULES[out.op](out, x, *options)  # What nothing reads is dropped later.
    defaults: tuple[Any, ...] = (None, None, 0, 1, False)
    kernel, stride, padding, dilation, ceil_mode = (*options, *defaults[len(options) :])
    kernel, stride = per_axis(kernel, 2), per_axis(stride or kernel, 2)
    overlaps = max(kernel) > 1 and all(s <= k for s, k in zip(stride, kernel, strict=True))
    is_plain = overlaps and per_axis(dilation, 2) == [1, 1] and not ceil_mode
    if (
        is_plain and x.ndim == 4 and _is_activation(x) and not x.node.may_be_nonfinite
    ):  # XNNPACK drops NaN.
        peaks = _layer(out, MAX_POOL, x, kernel, stride, per_axis(padding, 2))
    return peaks, indices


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
    aten.convolution.default: _convolution,
    aten.max_pool2d_with_indices.default: _max_pool,
}
