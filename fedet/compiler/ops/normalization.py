"""Batch, instance, layer and group normalisation: one standardisation over different axes."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedet.compiler.internals import current_mode, was_written
from fedet.compiler.ir.sizes import numel
from fedet.compiler.ops import native
from fedet.compiler.ops.precision import widened
from fedet.compiler.ops.registry import replaces

_CONVOLVED = "_fedet_convolved"


class _Normalize(torch.autograd.Function):
    """``(x - mean) / sqrt(variance + eps) * weight + bias``, with a backward pass in few sweeps."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, axes: list[int], eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.axes, ctx.bias_shape = axes, bias.shape
        ctx.inner = [axis for axis in axes if weight.shape[axis] == 1]
        ctx.folds = any(x.shape[axis] != 1 for axis in ctx.inner) or ctx.inner == axes
        mean = x.mean(axes, keepdim=True)
        centred = x - mean
        variance = (centred * centred).mean(axes, keepdim=True)
        if ctx.folds:
            # What rounding took from the mean is much beside the spread of a map that is mostly
            # its bias. The true difference is `centred - rest`, which is never written out.
            rest = centred.mean(axes, keepdim=True)
            excess = (rest * rest).clamp(max=torch.finfo(x.dtype).max)  # Or inf - inf is NaN.
            variance = (variance - excess).clamp(min=0)
        scale = torch.rsqrt(variance + eps)
        ctx.mark_non_differentiable(mean, variance)
        if ctx.folds:  # Many elements share each weight, so it joins the scale.
            ctx.save_for_backward(centred, scale, weight, rest)
            factor = scale * weight
            return centred * factor + (bias - rest * factor), mean, variance
        unit = centred * scale
        ctx.save_for_backward(unit, scale, weight, None)
        return unit * weight + bias, mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (saved, scale, weight, rest), axes = ctx.saved_tensors, ctx.axes
        if ctx.folds:
            count = math.prod(grad.shape[axis] for axis in ctx.inner)
            shift = grad.mean(ctx.inner, keepdim=True)
            slope = ((grad * saved).mean(ctx.inner, keepdim=True) - shift * rest) * scale
            for_weight = (slope * count).sum_to_size(weight.shape)
            for_bias = (shift * count).sum_to_size(ctx.bias_shape)
            if ctx.inner == axes:
                slope = slope * scale
                for_x = (grad - (shift - rest * slope) - saved * slope) * (scale * weight)
            else:  # A group's channels have weights of their own.
                shift, slope = (
                    (v * weight).mean(axes, keepdim=True) * scale for v in (shift, slope)
                )
                slope = slope * scale
                for_x = grad * (scale * weight) - saved * slope - (shift - rest * slope)
        else:
            for_weight = (grad * saved).sum_to_size(weight.shape)
            for_bias = grad.sum_to_size(ctx.bias_shape)
            grad = grad * weight
            shift, slope = grad.mean(axes, keepdim=True), (grad * saved).mean(axes, keepdim=True)
            for_x = (grad - shift - saved * slope) * scale
        return for_x, for_weight, for_bias, None, None


def _normalize(
    x: Tensor, weight: Tensor, bias: Tensor, axes: list[int], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, variance = _Normalize.apply(widened(x), widened(weight), widened(bias), axes, eps)
    return y.to(x.dtype), mean, variance


def _affine(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    absent = (1,) * x.dim()
    return (
        x.new_ones(absent) if weight is None else weight.view(shape),
        x.new_zeros(absent) if bias is None else bias.view(shape),
    )


@replaces(torch.conv1d, torch.conv2d, torch.conv3d)
def _remember_call(
    original: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any,
    **kwargs: Any,
) -> Tensor:  # fmt: skip
    y = original(input, weight, bias, *args, **kwargs)
    kept = [tensor if tensor is None else tensor.clone() for tensor in (input, weight, bias)]
    setattr(y, _CONVOLVED, (lambda *tensors: original(*tensors, *args, **kwargs), *kept))
    return y


def _folded(y: Tensor, scale: Tensor, shift: Tensor, mean: Tensor) -> Tensor | None:
    """``(y - mean) * scale + shift`` as the convolution that made ``y``, with other weights.

    Live weights are scaled on every call, which pays where they are the smaller.
    """
    has_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in (y, scale, shift))
    if not hasattr(y, _CONVOLVED) or has_gradient or was_written(y) or y.dtype != torch.float32:
        return None
    convolve, x, weight, bias = getattr(y, _CONVOLVED)
    read = current_mode().read  # type: ignore[union-attr]
    if native.packs(read(weight), read(y).shape):  # Live factors would make the weights live too.
        pays = read(scale).node.known
    else:
        pays = 2 * weight.numel() <= numel(read(y).shape)
    if x.dim() != weight.dim() or not pays:
        return None
    scale, offset = scale.view(-1), -mean.view(-1) if bias is None else bias - mean.view(-1)
    scaled = weight * scale.view(-1, *(1,) * (weight.dim() - 1))
    return convolve(x, scaled, offset * scale + shift.view(-1))


@replaces(functional.batch_norm, functional.instance_norm)
def _channel_norm(
    original: Any,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
    use_input_stats: bool = False,
) -> Tensor:
    shape = (1, -1, *(1,) * (input.dim() - 2))
    weight, bias = _affine(input, weight, bias, shape)
    if running_mean is None or running_var is None:
        running_mean = running_var = None
    elif not (training or use_input_stats):
        scale = weight * torch.rsqrt(widened(running_var).view(shape) + eps)
        if (folded := _folded(input, scale, bias, running_mean.view(shape))) is not None:
            return folded
        if weight.requires_grad and torch.is_grad_enabled():  # Its gradient needs the difference.
            return ((input - running_mean.view(shape)) * scale + bias).to(input.dtype)
        return (input * scale + (bias - running_mean.view(shape) * scale)).to(input.dtype)
    axes = [*([0] if original is functional.batch_norm else []), *range(2, input.dim())]
    y, mean, variance = _normalize(input, weight, bias, axes, eps)
    if running_mean is not None and running_var is not None:
        count = math.prod(input.shape[axis] for axis in axes)
        unbiased = variance * count / (count - 1)
        for running, seen in ((running_mean, mean), (running_var, unbiased)):
            running.copy_(running * (1 - momentum) + seen.mean(0).view(-1) * momentum)
    return y


@replaces(functional.layer_norm)
def _layer_norm(
    _: Any,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    leading = input.dim() - len(normalized_shape)
    affine = _affine(input, weight, bias, (*(1,) * leading, *normalized_shape))
    return _normalize(input, *affine, list(range(leading, input.dim())), eps)[0]


@replaces(functional.group_norm)
def _group_norm(
    _: Any,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x = input.unflatten(1, (num_groups, -1))
    affine = _affine(x, weight, bias, (1, num_groups, -1, *(1,) * (x.dim() - 3)))
    return _normalize(x, *affine, list(range(2, x.dim())), eps)[0].flatten(1, 2)


@replaces(functional.rms_norm)
def _rms_norm(
    _: Any,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    x = widened(input)
    power = (x * x).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    y = x * torch.rsqrt(power + (torch.finfo(x.dtype).eps if eps is None else eps))
    return (y if weight is None else y * weight).to(input.dtype)


@replaces(torch._weight_norm)
def _weight_norm(_: Any, direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


@contextlib.contextmanager
def traceable_averages(model: nn.Module) -> Iterator[None]:
    """BatchNorm with ``momentum=None`` reads its counter as a Python number. Keep it a tensor."""

    def set_momentum(module: Any, _: Any) -> None:
        module.momentum = 1 / (module.num_batches_tracked + 1)

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            counts = getattr(module, "num_batches_tracked", None) is not None
            if counts and "BatchNorm" in type(module).__name__ and module.momentum is None:
                undo.enter_context(module.register_forward_pre_hook(set_momentum))
                undo.callback(setattr, module, "momentum", None)
        yield
