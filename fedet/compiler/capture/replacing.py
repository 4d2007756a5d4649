"""Applies the rewrites that step in above autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from fedet.compiler.ops.registry import REPLACEMENTS


class Replacing(TorchFunctionMode):
    def __init__(self, observe: Callable[..., None] | None) -> None:
        """``observe(func, args, kwargs)`` sees each call first."""
        super().__init__()
        self._observe = observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._observe:
            self._observe(func, args, kwargs)
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            return args[0].detach().copy_(args[1].detach())
        if func in REPLACEMENTS:
            return REPLACEMENTS[func](func, *args, **kwargs)
        if getattr(func, "__module__", None) in ("torch.nn.functional", "torch.autograd"):
            with self:  # It may call functions that have a replacement.
                return redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs)
