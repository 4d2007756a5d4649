"""Applies the rewrites that step in above autograd."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from fedet.compiler.internals import note_unversioned
from fedet.compiler.ops.registry import REPLACEMENTS


class Replacing(TorchFunctionMode):
    def __init__(self, overrides: Mapping[Any, Any]) -> None:
        """``overrides`` take the place of the usual replacements of their functions."""
        super().__init__()
        self._overrides = overrides

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            return args[0].detach().copy_(args[1].detach())
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            note_unversioned(args[0])
        if func in REPLACEMENTS:
            return self._overrides.get(func, REPLACEMENTS[func])(func, *args, **kwargs)
        if getattr(func, "__module__", None) in ("torch.nn.functional", "torch.autograd"):
            with self:  # It may call functions that have a replacement.
                return redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs)
