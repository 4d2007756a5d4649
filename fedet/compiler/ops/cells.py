"""One step of each kind of recurrent layer, and its gradients.

A cell takes the hidden state's product, the input's term and the state, all as (units, batch). It
gives the new state, and a function from that state's gradients to those of the product, the term
and the old state. A term or a gradient that is absent is the number 0.
"""

from collections.abc import Callable
from typing import Any

import torch

from fedet.compiler.ir.graph import aten
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops.activations import SATURATED, sigmoid
from fedet.compiler.ops.elementwise import clamp
from fedet.compiler.ops.registry import by_rule
from fedet.compiler.ops.shapes import concat, narrow

Step = tuple[list[Any], Callable[..., tuple[Value, Value, list[Any]]]]


def _lstm(product: Value, term: Value, state: list[Value]) -> Step:
    # One clamp of all gates spares each sigmoid its own, and changes no result.
    gates, units = clamp(product + term, -SATURATED, SATURATED), state[1].shape[0]
    i, f, g, o = (narrow(gates, 0, k * units, units) for k in range(4))
    i, f, g, o = sigmoid(i), sigmoid(f), _tanh(g), sigmoid(o)
    cell = f * state[1] + i * g
    squashed = _tanh(cell)

    def backward(of_hidden: Value, of_cell: Any) -> tuple[Value, Value, list[Any]]:
        # A sigmoid's slope is s - s * s and a tanh's 1 - t * t, so the gates share products.
        of_squashed = of_hidden * o
        shown = of_squashed * squashed
        of_cell += of_squashed - shown * squashed
        of_g, of_old = of_cell * i, of_cell * f
        added, kept = of_g * g, of_old * state[1]
        of_gates = [added - added * i, kept - kept * f, of_g - added * g, shown - shown * o]
        return (joined := concat(of_gates, 0)), joined, [0, of_old]

    return [o * squashed, cell], backward


def _gru(product: Value, term: Value, state: list[Value]) -> Step:
    units = state[0].shape[0]
    both = sigmoid(narrow(product, 0, 0, 2 * units) + narrow(term, 0, 0, 2 * units))
    reset, keep = narrow(both, 0, 0, units), narrow(both, 0, units, units)
    recalled = narrow(product, 0, 2 * units, units)
    new = _tanh(narrow(term, 0, 2 * units, units) + reset * recalled)
    change = state[0] - new

    def backward(of_hidden: Value) -> tuple[Value, Value, list[Any]]:
        kept = of_hidden * keep
        of_new = _before(aten.tanh_backward, of_hidden - kept, new)
        of_gates = concat([of_new * recalled, of_hidden * change], 0)
        of_both = _before(aten.sigmoid_backward, of_gates, both)
        return concat([of_both, of_new * reset], 0), concat([of_both, of_new], 0), [kept]

    return [change * keep + new], backward


def _plain(activation: Callable[[Value], Value], op: Any, *options: Any) -> Any:
    def cell(product: Value, term: Value, _: list[Value]) -> Step:
        hidden = activation(product + term)

        def backward(of_hidden: Value) -> tuple[Value, Value, list[Any]]:
            return (of_sum := _before(op, of_hidden, hidden, *options)), of_sum, [0]

        return [hidden], backward

    return cell


def _tanh(x: Value) -> Value:
    return pointwise(aten.tanh.default, x)


def _before(op: Any, gradient: Value, result: Value, *options: Any) -> Value:
    """The gradient of an activation's input, by the ``op`` of its backward pass."""
    return by_rule(op.default, result.shape, gradient, result, *options)


CELLS: dict[Any, Callable[[Value, Value, list[Value]], Step]] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: _plain(_tanh, aten.tanh_backward),
    torch.rnn_relu: _plain(lambda x: clamp(x, 0, None), aten.threshold_backward, 0),
}
