"""Half-precision and quantised weights as the float32 ones that a program computes with."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

HALF = (torch.float16, torch.bfloat16)
_CASTS = (Tensor.half, Tensor.bfloat16)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def is_encoded(tensor: Tensor) -> bool:
    """Whether it is a subclass that keeps its values in other tensors, as torchao's do."""
    return hasattr(tensor, "__tensor_flatten__")


def stand_in(tensor: Tensor) -> Tensor | None:
    """A plain float32 tensor with the values of a frozen one, if it needs one.

    Raises:
        ValueError: No plain tensor would do the same work. The text says why.
    """
    if nn.parameter.is_lazy(tensor) or not tensor.is_cpu:
        return None
    with torch.inference_mode(False), torch.no_grad():
        if is_encoded(tensor):
            plain = _decoded(tensor)
        elif tensor.dtype in HALF:
            plain = tensor.float()
        elif tensor.is_inference():  # Autograd cannot keep it for a backward pass.
            plain = tensor.clone()
        else:
            return None
        return nn.Parameter(plain, False) if isinstance(tensor, nn.Parameter) else plain


def _decoded(weight: Tensor) -> Tensor:
    try:
        plain = weight.dequantize().float()
        if is_encoded(plain):
            raise TypeError("dequantize() gives no plain tensor")
    except Exception as error:
        raise ValueError(
            f"is a {type(weight).__name__} whose values cannot be read ({error!r:.120}). Export "
            "the model with plain tensors"
        ) from error
    if getattr(weight, "act_quant_kwargs", None) or not _multiplies_alike(weight, plain):
        raise ValueError(
            "is quantised in a way that also changes the layer's input, which a program cannot "
            "do. Quantise only the weights, as torchao's Int8WeightOnlyConfig does"
        )
    return plain


def _multiplies_alike(weight: Tensor, plain: Tensor) -> bool:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, *weight.shape[-1:], generator=generator).to(weight.dtype)
    try:
        actual, expected = functional.linear(x, weight), functional.linear(x.float(), plain)
    except Exception:
        return True  # It is no linear layer's weight.
    tolerance = 1e-4 if weight.dtype == torch.float32 else 3e-2
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())


class FullPrecision(TorchFunctionMode):
    """Runs ``autocast`` regions in float32 and, with ``widen``, casts to half precision too."""

    def __init__(self, *, widen: bool) -> None:
        super().__init__()
        self._widen = widen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD:
            with self:  # A checkpointed layer runs its forward pass again.
                return redispatch_function(func, types, args, kwargs)
        if self._widen:
            func = Tensor.float if func in _CASTS else func
            args, kwargs = _widened(args), {key: _widened(v) for key, v in kwargs.items()}
        if not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_widened, value))
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value
