"""LSTM, GRU and plain RNN layers, unrolled with the batch as the last axis.

Only the hidden-to-hidden product has to run step by step. The input's projection and every weight
gradient are one matrix product over all steps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedet.compiler.ops.activations import SATURATED
from fedet.compiler.ops.registry import replaces


class _Recurrence(torch.autograd.Function):
    """Passes ``terms`` through, each of which is then added to ``weight.detach() @ state``.

    The gradient of ``terms`` is therefore that of those products too, so the weight's follows from
    it at once. ``states`` is filled with (step, state) pairs as the steps run.
    """

    @staticmethod
    def forward(ctx: Any, terms: Tensor, weight: Tensor, states: list[Any]) -> Tensor:
        ctx.states = states
        return terms.view_as(terms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        states = torch.stack([state for _, state in sorted(ctx.states, key=lambda pair: pair[0])])
        return grad, grad.transpose(0, 1).flatten(1) @ states.transpose(0, 1).flatten(1).T, None


class _Saturate(torch.autograd.Function):
    """Clamps all gates at once, which spares each sigmoid its own clamp and changes no result."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor) -> Tensor:
        return gates.clamp(-SATURATED, SATURATED)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _direction(
    kind: Any, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], biased: bool, back: bool
) -> tuple[Tensor, list[Tensor]]:
    """One pass over (steps, features, batch). ``state`` is [h] or [h, c], as (units, batch)."""
    steps, (input_weight, hidden_weight) = x.shape[0], weights[:2]
    biases = [b[:, None] for b in weights[2:4]] if biased else [x.new_zeros(1, 1)] * 2
    projection = weights[-1] if len(weights) % 2 else None
    is_gru = kind is torch.gru  # Its gates need the input's and the state's terms apart.
    inputs = input_weight @ x.transpose(0, 1).flatten(1)
    inputs = inputs + (biases[0] if is_gru else biases[0] + biases[1])
    inputs = inputs.unflatten(1, (steps, x.shape[2])).transpose(0, 1)
    seen: list[Any] = []
    terms = biases[1].expand(inputs.shape) if is_gru else inputs
    terms = _Recurrence.apply(terms, hidden_weight, seen).unbind()
    from_input, fixed, outputs = inputs.unbind() if is_gru else (), hidden_weight.detach(), {}
    for t in range(steps)[:: -1 if back else 1]:
        seen.append((t, state[0].detach()))
        gates = fixed @ state[0] + terms[t]
        if kind is torch.lstm:
            i, f, g, o = _Saturate.apply(gates).chunk(4)
            cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
            hidden = o.sigmoid() * cell.tanh()
            state = [hidden if projection is None else projection @ hidden, cell]
        elif is_gru:
            sizes = [2 * state[0].shape[0], state[0].shape[0]]
            (both, new), (input_both, input_new) = gates.split(sizes), from_input[t].split(sizes)
            reset, keep = (both + input_both).sigmoid().chunk(2)
            new = (input_new + reset * new).tanh()
            state = [(state[0] - new) * keep + new]
        else:
            state = [gates.tanh() if kind is torch.rnn_tanh else gates.relu()]
        outputs[t] = state[0]
    return torch.stack([outputs[t] for t in range(steps)]), state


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
