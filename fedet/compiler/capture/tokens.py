"""How many targets a loss is the mean of, so that batches can be weighted by them."""

from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class TokenCounter(TorchFunctionMode):
    """Counts the targets that each mean cross-entropy does not ignore."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_loss = func in (functional.cross_entropy, functional.nll_loss)
        if is_loss and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            self.counts.append((args[1] != kwargs["ignore_index"]).sum())
        return result
