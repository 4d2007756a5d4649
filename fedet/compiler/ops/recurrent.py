"""LSTM, GRU and plain RNN layers, unrolled with the batch as the last axis.

Only the hidden-to-hidden product has to run step by step. Every weight gradient is one matrix
product over all steps, and so is the input's projection if one step has too few columns for it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedet.compiler.internals import current_mode
from fedet.compiler.ir.graph import aten
from fedet.compiler.ir.panels import paid_columns
from fedet.compiler.ir.sizes import largest
from fedet.compiler.ir.value import Value
from fedet.compiler.ops import cells
from fedet.compiler.ops.registry import by_rule, replaces
from fedet.compiler.ops.shapes import concat, narrow

_FULL = 1.1
"""A batch fills a product's panels if it pays for at most this many columns for each row."""
_CACHED = 2**20
"""The most input weights that are worth reading again at each step."""


class _Steps(torch.autograd.Function):
    """A layer's loop over ``terms``, the projected inputs as (steps, gates, batch).

    If the weight has more columns than the state has units, ``terms`` are the inputs themselves,
    and each step multiplies them together with the state.

    It adds the loop to the graph directly, both ways. Tracing each step's operators on tensors with
    a symbolic batch size would take ten times as long.
    """

    @staticmethod
    def forward(ctx: Any, kind: Any, back: bool, *tensors: Any) -> Any:
        recorder: Any = current_mode()
        terms, weight, bias, projection, *state = (_read(recorder, t) for t in tensors)
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.projection, ctx.steps, outputs = weight, projection, {}, {}
        ctx.shapes = [tensor if tensor is None else tensor.shape for tensor in tensors]
        ctx.joins = weight.shape[1] != state[0].shape[0]
        # Adding a column to each column is far slower than adding two matrices.
        bias = Value.of(bias.expand(weight.shape[0], terms.shape[2]).dense()) if bias else 0
        for t, term in list(enumerate(_unstacked(terms)))[:: -1 if back else 1]:
            before = concat([term, state[0]], 0) if ctx.joins else state[0]
            product = _product(weight, before) + bias
            added: Any = 0 if ctx.joins else term
            state, backward = cells.CELLS[kind](product, added, state)
            ctx.steps[t] = before, state[0], backward
            outputs[t] = state[0] = _product(projection, state[0]) if projection else state[0]
        shapes = [(ctx.shapes[0][0], *ctx.shapes[4]), *ctx.shapes[4:]]
        results = [torch.empty(shape, dtype=terms.dtype) for shape in shapes]
        for result, value in zip(results, [_stacked(outputs), *state], strict=True):
            recorder.bind(result, value)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> Any:
        recorder: Any = current_mode()
        (steps, features, batch), dtype = ctx.shapes[0], ctx.weight.dtype

        def tensor(value: Value, *shape: Any) -> Tensor:
            recorder.bind(result := torch.empty(shape, dtype=dtype), value)
            return result

        def over_steps(parts: dict[int, Value]) -> Tensor:
            """As (features, steps * batch)."""
            stacked = _stacked(parts)
            return tensor(stacked, steps, stacked.shape[1], batch).transpose(0, 1).flatten(1)

        zeros = recorder.read(torch.zeros(ctx.shapes[4], dtype=dtype))
        outputs = _unstacked(recorder.read(given[0])) if given[0] is not None else [0] * steps
        state: list[Any] = [_read(recorder, gradient) or 0 for gradient in given[1:]]
        state[0] = state[0] or zeros
        of_outputs, of_products, of_terms = {}, {}, {}
        weight, units, is_wanted = ctx.weight.transpose(), zeros.shape[0], ctx.needs_input_grad[2]
        if not is_wanted:
            weight = narrow(weight, 0, weight.shape[0] - units, units)
        for t, (_, _, backward) in reversed(ctx.steps.items()):
            of_outputs[t] = state[0] = outputs[t] + state[0]
            if ctx.projection:
                state[0] = _product(ctx.projection.transpose(), state[0])
            of_products[t], of_terms[t], state = backward(*state)
            of_before = _product(weight, of_products[t])
            if ctx.joins and is_wanted:
                of_terms[t] = narrow(of_before, 0, 0, features)
            state[0] += narrow(of_before, 0, weight.shape[0] - units, units)
        before, after = ({t: step[i] for t, step in ctx.steps.items()} for i in (0, 1))
        products = over_steps(of_products)
        return (
            None,
            None,
            tensor(_stacked(of_terms), *ctx.shapes[0]) if is_wanted else None,
            products @ over_steps(before).T,
            ctx.shapes[2] and products.sum(1, keepdim=True),
            ctx.projection and over_steps(of_outputs) @ over_steps(after).T,
            *(tensor(value, *shape) for value, shape in zip(state, ctx.shapes[4:], strict=True)),
        )


def _read(recorder: Any, tensor: Tensor | None) -> Any:
    return None if tensor is None else recorder.read(tensor)


def _product(weight: Value, x: Value) -> Value:
    return by_rule(aten.mm.default, (weight.shape[0], x.shape[1]), weight, x)


def _unstacked(x: Value) -> list[Value]:
    return by_rule(aten.unbind.int, x.shape[1:], x)


def _stacked(parts: dict[int, Value]) -> Value:
    in_order = [parts[t] for t in range(len(parts))]
    return by_rule(aten.stack.default, (len(parts), *in_order[0].shape), in_order)


def _direction(
    kind: Any, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], biased: bool, back: bool
) -> tuple[Tensor, list[Tensor]]:
    """One pass over (steps, features, batch). ``state`` is [h] or [h, c], as (units, batch)."""
    projection = weights[-1] if len(weights) % 2 else None
    outputs, *last = _Steps.apply(kind, back, *_terms(kind, x, weights, biased), projection, *state)
    return outputs, last


def _terms(
    kind: Any, x: Tensor, weights: Sequence[Tensor], biased: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The terms of `_Steps`, with the weight and the bias of each step's product."""
    recorder: Any = current_mode()
    rows = largest(recorder.read(x).shape[2])
    fits = paid_columns(rows) <= _FULL * rows and weights[0].numel() <= _CACHED
    if fits and kind is not torch.gru and len({w.requires_grad for w in weights}) == 1:
        if not biased:
            return x, torch.cat(list(weights[:2]), 1), None
        x = torch.cat([x.new_ones(x.shape[0], 1, x.shape[2]), x], 1)  # The bias is one more input.
        return x, torch.cat([(weights[2] + weights[3])[:, None], *weights[:2]], 1), None
    inputs, hidden_bias = weights[0] @ x.transpose(0, 1).flatten(1), None
    if biased and kind is torch.gru:  # Its gates need the input's and the state's terms apart.
        inputs, hidden_bias = inputs + weights[2][:, None], weights[3][:, None]
    elif biased:
        inputs = inputs + (weights[2] + weights[3])[:, None]
    return inputs.unflatten(1, (x.shape[0], x.shape[2])).transpose(0, 1), weights[1], hidden_bias


@replaces(torch._pack_padded_sequence)
def _packed(*_: Any) -> None:
    raise NotImplementedError("a PackedSequence, whose shape depends on the data. Pad and mask")


@replaces(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def recurrent(
    kind: Any,
    x: Tensor,
    first: Any,
    weights: Any,
    biased: Any,
    *options: Any,
    direction: Any = _direction,
) -> Any:
    """All layers and directions, each of which ``direction`` runs."""
    if not isinstance(biased, bool):  # The overload for a PackedSequence.
        return kind(x, first, weights, biased, *options)
    layers, dropout, training, bidirectional, batch_first = options
    first, directions = first if kind is torch.lstm else [first], 2 if bidirectional else 1
    count, last = len(weights) // (layers * directions), []
    x = x.permute(1, 2, 0) if batch_first else x.transpose(1, 2)
    for layer in range(layers):
        if layer:
            x = torch.dropout(x.transpose(1, 2), dropout, training).transpose(1, 2)
        passes = []
        for at in range(layer * directions, (layer + 1) * directions):
            own, start = weights[at * count : (at + 1) * count], [s[at].T for s in first]
            output, state = direction(kind, x, start, own, biased, back=at % directions == 1)
            passes.append(output)
            last.append([part.T for part in state])
        x = torch.cat(passes, 1)
    output = x.transpose(1, 2).contiguous()  # As in PyTorch, so that the same views work on it.
    output = output.transpose(0, 1) if batch_first else output
    return output, *(torch.stack(parts) for parts in zip(*last, strict=True))
