"""Connectionist temporal classification (Graves et al., 2006), unrolled over the time steps."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedet.compiler.ops.registry import replaces
from fedet.compiler.ops.scans import shifted

_NEVER = -1e38
"""The logarithm of zero. With -inf, a state that no path reaches would have a NaN gradient."""
_LARGEST_LOG = 88.0


@replaces(functional.ctc_loss)
def _ctc_loss(
    _: Any, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any,
    blank: int = 0, reduction: str = "mean", zero_infinity: bool = False,
) -> Tensor:  # fmt: skip
    """The lengths are data. They only choose which step and which states give the result."""
    is_batch = log_probs.dim() == 3
    scores = log_probs if is_batch else log_probs.unsqueeze(1)
    steps, lengths = (torch.as_tensor(n).long().flatten() for n in (input_lengths, target_lengths))
    labels = _padded(targets.long(), lengths, blank)
    # The states are the labels, with a blank before and after each.
    states = torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1)
    states = functional.pad(states, (0, 1), value=blank)
    emissions = scores.gather(2, states.expand(scores.shape[0], -1, -1)).clamp(min=_NEVER)
    forward = _forward_variables(emissions, states != shifted(states, 1, 2, blank))

    last = forward.gather(0, steps.view(1, -1, 1).expand(1, -1, states.shape[1]))[0]
    ends = (part.gather(1, 2 * lengths[:, None]) for part in (last, shifted(last, 1, 1, _NEVER)))
    losses = -_log_sum(*ends).squeeze(1)
    # PyTorch's gradient adds the probabilities, a term that a preceding log_softmax takes out.
    used = torch.arange(scores.shape[0])[:, None] < steps
    chances = torch.where(used[..., None], scores.clamp(max=_LARGEST_LOG), _NEVER).exp()
    losses = losses + (chances - chances.detach()).sum((0, 2))
    losses = torch.where(losses > -_NEVER / 2, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        return (losses / lengths.clamp(min=1)).mean()
    return losses.sum() if reduction == "sum" else losses if is_batch else losses.squeeze(0)


def _padded(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """A row of labels for each sequence, with blanks after its length."""
    if targets.dim() == 1:  # All sequences, end to end.
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(targets.shape[0])
        targets = targets[places.clamp(max=targets.shape[0] - 1)]
    return torch.where(torch.arange(targets.shape[1]) < lengths[:, None], targets, blank)


def _forward_variables(emissions: Tensor, may_skip: Tensor) -> Tensor:
    """The log-probability of being in each state: before the first step, and after each."""
    toll = (~may_skip).to(emissions.dtype) * _NEVER
    start = (torch.arange(may_skip.shape[1]) > 0).to(emissions.dtype) * _NEVER
    alphas = [start.expand(may_skip.shape)]
    for emission in emissions.unbind():
        padded = functional.pad(alphas[-1], (2, 0), value=_NEVER)
        alpha = _log_sum(alphas[-1], padded[:, 1:-1], padded[:, :-2] + toll) + emission
        alphas.append(alpha.clamp(min=_NEVER))
    return torch.stack(alphas)


def _log_sum(*terms: Tensor) -> Tensor:
    stacked = torch.stack(terms)
    peak = stacked.detach().amax(0)
    return (stacked - peak).exp().sum(0).log() + peak
