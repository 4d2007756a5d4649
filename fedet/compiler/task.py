"""The user's model, loss and example batch, and running them without leaving a mark."""

import contextlib
import copy
import dataclasses
import inspect
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedet.compiler.internals import tree_flatten_with_path
from fedet.data.batch import InputSpec
from fedet.data.source import leaves, map_leaves
from fedet.errors import ExportError

_USUAL = {"float64": "float32", "int32": "int64", "int16": "int64"}
"""What PyTorch's layers and losses take in place of these NumPy dtypes."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Task:
    """A model, its loss and an example batch. ``accuracy_of`` names the model's prediction."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., torch.Tensor],
        example: Any,
        accuracy_of: str | int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module) or not callable(loss):
            raise ExportError(
                "export takes a torch.nn.Module and a function of (output, y), not a "
                f"{type(model).__name__} and a {type(loss).__name__}."
            )
        if isinstance(loss, type):
            raise ExportError(f"The loss is a class. Pass an instance: {loss.__name__}().")
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise ExportError("The model holds TorchScript. Export the module that was scripted.")
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise ExportError(f"The example must be a pair (x, y), not {example!r:.80}.")
        self.model, self.loss = model, loss
        self.accuracy_of = None if accuracy_of is None else str(accuracy_of)
        self._order = list(self.state_dict())
        x = map_leaves(_as_tensor, _tuples(example[0]), "x")
        y = map_leaves(_as_tensor, _tuples(example[1]), "y")
        self._x, self._y = x, y
        self.example: dict[str, torch.Tensor] = leaves(x, "x") | leaves(y, "y")
        self.batch_size = next((len(t) for t in leaves(self._x, "x").values() if t.dim()), 0)
        if not self.batch_size:
            raise ExportError("The example's x has no rows. Its length sets the batch size.")
        self.inputs = [self._spec(name, tensor) for name, tensor in self.example.items()]
        trainable = {name for name, p in model.named_parameters() if p.requires_grad}
        self.parameters = {name: t for name, t in self.tensors().items() if name in trainable}

    def _spec(self, name: str, tensor: torch.Tensor) -> InputSpec:
        shape, finite = tuple(tensor.shape), bool(tensor.isfinite().all())
        batched = shape[:1] == (self.batch_size,)
        sample = 0 if tensor.is_floating_point() or not tensor.numel() else int(tensor.min())
        dtype = dtype_name(tensor.dtype)
        return InputSpec(name, shape, dtype, batched, finite=finite, sample=max(sample, 0))

    def modules(self) -> list[nn.Module]:
        """Those of the model, and of the loss."""
        roots = (root for root in (self.model, self.loss) if isinstance(root, nn.Module))
        return [module for root in roots for module in root.modules()]

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The tensors of ``model.state_dict()`` themselves."""
        entries = self.model.state_dict(keep_vars=True).items()
        return {name: tensor for name, tensor in entries if isinstance(tensor, torch.Tensor)}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and buffers in the order of `state_dict`, a tied one under its first name."""
        found = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        return {name: found[name] for name in self._order if name in found} | found

    def unregistered_tensors(self) -> dict[str, torch.Tensor]:
        """Tensors that no state holds: plain attributes, and the loss's buffers."""
        found = {
            f"{type(module).__name__}.{name} of module {i}": value
            for i, module in enumerate(self.modules())
            for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items()
            if type(value) is torch.Tensor and not value.requires_grad
        }
        own = set(map(id, self.tensors().values()))
        return {name: tensor for name, tensor in found.items() if id(tensor) not in own}

    def tensor(self, name: str) -> torch.Tensor:
        """What the model holds under ``name`` now; ``forward`` may have replaced it."""
        path, _, attribute = name.rpartition(".")
        return getattr(self.model.get_submodule(path), attribute)

    def batch(self, rows: int) -> list[torch.Tensor]:
        pairs = zip(self.inputs, self.example.values(), strict=True)
        return [(tensor[:rows] if spec.batched else tensor).clone() for spec, tensor in pairs]

    def pair(self, batch: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        """A flat batch as ``(x, y)``, nested like the example."""
        find = dict(zip(self.example, batch, strict=True)).__getitem__
        x = map_leaves(lambda name, _: find(name), self._x, "x")
        return x, map_leaves(lambda name, _: find(name), self._y, "y")

    def call(self, batch: Sequence[torch.Tensor]) -> tuple[Any, dict[str, torch.Tensor]]:
        """The loss, and the model's output tensors by position or key."""
        x, y = self.pair(batch)
        output = self.forward(x)
        # Copies, since the loss may write to what it is given.
        outputs = {name: tensor.clone() for name, tensor in output_tensors(output).items()}
        return self.loss(output, y), outputs

    def forward(self, x: Any) -> Any:
        args, kwargs = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
        try:
            inspect.signature(self.model.forward).bind(*args, **kwargs)
        except TypeError:  # Then the model takes the tuple or dict whole.
            args, kwargs = (x,), {}
        return self.model(*args, **kwargs)

    @contextlib.contextmanager
    def running(self, *, training: bool) -> Iterator[None]:
        """Run on the plain code paths, then put back modes, attributes and random state."""
        saved = [(part, copy.copy(part)) for m in self.modules() for part in _containers(vars(m))]
        fast_path = torch.backends.mha.get_fastpath_enabled()
        with (
            warnings.catch_warnings(action="ignore"),
            torch.inference_mode(False),
            torch.set_grad_enabled(training),
            torch.random.fork_rng(devices=[]),
            torch.backends.mkldnn.flags(enabled=False),
            torch.backends.nnpack.flags(enabled=False),
            torch.backends.opt_einsum.flags(enabled=False),
            sdpa_kernel(SDPBackend.MATH),
        ):
            try:
                torch.backends.mha.set_fastpath_enabled(False)
                if not training:
                    self.model.eval()
                yield
            finally:
                torch.backends.mha.set_fastpath_enabled(fast_path)
                for part, contents in saved:
                    part.clear()
                    (part.update if hasattr(part, "update") else part.extend)(contents)


def _containers(part: Any, depth: int = 3) -> Iterator[Any]:
    """What a module may fill as it runs: its attributes, its hooks, and lists and caches."""
    if type(part) in (dict, OrderedDict, defaultdict, list, deque, set):
        yield part
        for item in (part.values() if isinstance(part, dict) else part) if depth > 1 else ():
            yield from _containers(item, depth - 1)


def output_tensors(output: Any) -> dict[str, torch.Tensor]:
    """The tensors in what a model returned, by position or key."""
    found = tree_flatten_with_path(_plain(output))[0]
    return {_label(path): leaf for path, leaf in found if isinstance(leaf, torch.Tensor)}


def _plain(output: Any) -> Any:
    """An output object as a dict."""
    if isinstance(output, Mapping):
        return dict(output)
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return output


def _tuples(tree: Any) -> Any:
    """A ``DataLoader`` gives several inputs as a list."""
    is_group = isinstance(tree, list) and tree and isinstance(tree[0], torch.Tensor)
    return tuple(tree) if is_group else tree


def _as_tensor(name: str, value: Any) -> torch.Tensor:
    try:
        if not isinstance(value, torch.Tensor):
            array = np.array(value)
            value = torch.from_numpy(array.astype(_USUAL.get(array.dtype.name, array.dtype)))
        tensor = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        sound = (tensor.numpy() < np.inf).all()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ExportError(f"The example's {name} is not a plain tensor: {error}") from error
    if not sound:
        raise ExportError(f"The example's {name} holds NaN or inf. Only a mask's -inf is allowed.")
    return tensor


def _label(path: Sequence[Any]) -> str:
    parts = (getattr(key, "key", getattr(key, "name", getattr(key, "idx", key))) for key in path)
    return ".".join(map(str, parts)) or "0"
