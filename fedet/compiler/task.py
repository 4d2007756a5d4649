"""The user's model, loss and example batch, and running them without leaving a mark."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedet.compiler import precision, wrappers
from fedet.compiler.example import as_tensor, inputs_only, named, read_example
from fedet.compiler.internals import tree_flatten_with_path
from fedet.compiler.problems import Problems, abridged
from fedet.compiler.snapshot import reachable, restoring
from fedet.data.batch import InputSpec
from fedet.data.source import leaves, map_leaves
from fedet.errors import ExportError

_WORTH_REUSING = 2**16
"""Getting fresh memory for a tensor of this many elements takes longer than filling it."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclasses.dataclass(frozen=True)
class FrozenWeight:
    """A weight as the program's base holds it: float32 ``values``, or int8 ones and a ``scale``."""

    values: torch.Tensor
    scale: torch.Tensor | None = None


class Task:
    """A model, its loss and an example batch. ``accuracy_of`` names the model's prediction.

    Attributes:
        frozen: The weights that go into the program's base, by name.
        packs: Whether memory allows XNNPACK its own copies of the frozen weights.
        packed: The names of frozen matrices that XNNPACK may pack once, when it loads a method.
        shaker: Changes each frozen parameter slightly for a run, to show what rounding can do.
        unpadded: The outputs that padding would change, which the program does not offer.
    """

    has_loss = True
    optimize = packs = recompute = False
    counts_tokens = False
    per_example = False
    autograd_in_eval = False
    shaker: Callable[[torch.Tensor], torch.Tensor] | None = None
    unpadded: Collection[str] = ()
    packed: Sequence[str] = ()

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., torch.Tensor],
        example: Any,
        accuracy_of: str | int | None = None,
    ) -> None:
        if isinstance(model, torch.export.ExportedProgram):
            raise ExportError(
                "The model is an ExportedProgram. Export the module that it was made from, or "
                "else its .module()."
            )
        if not isinstance(model, nn.Module):
            raise ExportError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        if not callable(loss):
            kind = type(loss).__name__
            raise ExportError(f"The loss must be a function of (output, y), not a {kind}.")
        if isinstance(loss, type):
            raise ExportError(f"The loss is a class. Pass an instance: {loss.__name__}().")
        if problems := list(wrappers.conversion_problems(model)):
            raise Problems(abridged(problems))
        x, y, self.names = read_example(example)
        y = y if self.has_loss else None
        self.model, self.loss = model, loss
        self.accuracy_of = None if accuracy_of is None else str(accuracy_of)
        self._training = True
        self.frozen: dict[str, FrozenWeight] = {}
        self._scratch: dict[str, torch.Tensor] = {}
        self._stand_ins = _stand_ins(model, loss, trains=self.has_loss)
        self._widens = any(old.dtype in precision.HALF for old, _ in self._stand_ins.values())
        self._order = list(self.state_dict())
        convert = functools.partial(as_tensor, widen=self._widens)
        x = map_leaves(convert, x, "x")
        y = map_leaves(convert, y, "y")
        self._x, self._y = x, y
        self.example: dict[str, torch.Tensor] = leaves(x, "x") | leaves(y, "y")
        self.batch_size = next((len(t) for t in leaves(self._x, "x").values() if t.dim()), 0)
        if not self.batch_size:
            raise ExportError("The example's x has no rows. Its length sets the batch size.")
        self.inputs = named([self._spec(*item) for item in self.example.items()], self.names)
        trainable = {
            name for name, p in model.named_parameters() if p.requires_grad and self.has_loss
        }
        self.parameters = {name: t for name, t in self.tensors().items() if name in trainable}

    def _spec(self, name: str, tensor: torch.Tensor) -> InputSpec:
        shape, finite = tuple(tensor.shape), bool(tensor.isfinite().all())
        batched = shape[:1] == (self.batch_size,)
        sample = 0 if tensor.is_floating_point() or not tensor.numel() else int(tensor.min())
        dtype = dtype_name(tensor.dtype)
        return InputSpec(name, shape, dtype, batched, finite=finite, sample=max(sample, 0))

    @property
    def length(self) -> Any:
        """The example's length, if a program may take others too."""
        return next((spec.shape[1] for spec in self.inputs if spec.lengths), None)

    def at_length(self, length: int) -> "Task":
        """The same task, with the example's sequences thinned out or repeated to ``length``.

        Thinning keeps some labels where a cut would leave only a prompt. An input that may hold
        lengths or positions is brought within the new length.
        """
        task, old = copy.copy(self), self.length
        task.inputs, task.example = [*self.inputs], {**self.example}
        for i, (spec, tensor) in enumerate(zip(self.inputs, self.example.values(), strict=True)):
            if spec.lengths:
                places = torch.arange(length) * max(length, spec.shape[1]) // length
                task.example[spec.name] = tensor[:, places % spec.shape[1]]
                shape = spec.shape_for(self.batch_size, length)
                task.inputs[i] = dataclasses.replace(spec, shape=shape)
            elif length < old and spec.dtype in ("int32", "int64") and (tensor <= old).all():
                task.example[spec.name] = tensor.clamp(max=(most := max(length - 1, 1)))
                task.inputs[i] = dataclasses.replace(spec, sample=min(spec.sample, most))
        return task

    def freeze(self, name: str, weight: FrozenWeight) -> None:
        """Let ``weight`` take a parameter's place. Only `scratch` has a rounded one's floats."""
        self.frozen[name] = weight
        if weight.scale is not None:
            own, hollow = self.model.get_parameter(name), torch.tensor(torch.nan)
            self._stand_ins[id(own)] = own, nn.Parameter(hollow.expand(own.shape), False)

    def thaw(self, name: str) -> None:
        """Undo `freeze`, if it was called."""
        if self.frozen.pop(name, None):
            own = self.model.get_parameter(name)
            plain = precision.stand_in(own)
            self._stand_ins[id(own)] = own, own if plain is None else plain

    def scratch(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of one of `tensors` that a run may write to. It lasts until the next run."""
        if name not in self.frozen and (tensor.requires_grad or tensor.numel() < _WORTH_REUSING):
            return tensor.data.clone()
        if name not in self._scratch or self._scratch[name].shape != tensor.shape:
            self._scratch[name] = torch.empty_like(tensor.data)
        weight = self.frozen.get(name)
        if weight is None or weight.scale is None:
            return self._scratch[name].copy_(tensor.data)
        return self._scratch[name].copy_(weight.values).mul_(weight.scale)

    def release(self) -> None:
        """Free the memory behind `scratch`."""
        self._scratch.clear()

    def modules(self) -> list[nn.Module]:
        """Those of the model, and of the loss."""
        roots = (root for root in (self.model, self.loss) if isinstance(root, nn.Module))
        return [module for root in roots for module in root.modules()]

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The tensors of ``model.state_dict()`` themselves."""
        entries = self.model.state_dict(keep_vars=True).items()
        return {name: self._used(t) for name, t in entries if isinstance(t, torch.Tensor)}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and buffers in the order of `state_dict`, a tied one under its first name."""
        found = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        found = {name: found[name] for name in self._order if name in found} | found
        return {name: self._used(tensor) for name, tensor in found.items()}

    def _used(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._stand_ins[id(tensor)][1] if id(tensor) in self._stand_ins else tensor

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
        """The model's output, in the mode of `running`."""
        if not self._training:
            self.model.eval()  # Only now, as it may write to weights: some merge their adapters.
        args, kwargs = ((), x) if isinstance(x, dict) else (x if isinstance(x, tuple) else (x,), {})
        try:
            inspect.signature(wrappers.unwrapped(self.model).forward).bind(*args, **kwargs)
        except TypeError:  # Then the model takes the tuple or dict whole.
            args, kwargs = (x,), {}
        return self.model(*args, **kwargs)

    def parts(self) -> list[Any]:
        """The model's and the loss's modules, and the objects that they hold."""
        return reachable([*self.modules(), self.loss])

    def restoring(self, parts: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Afterwards put back all of `parts` but the values of `tensors`."""
        return restoring(parts, spared={*map(id, self.tensors().values()), *self._stand_ins})

    @contextlib.contextmanager
    def running(self, *, training: bool) -> Iterator[None]:
        """Run on the plain float32 code paths, then put back all that the user's code changed."""
        parts, fast_path = self.parts(), torch.backends.mha.get_fastpath_enabled()
        with (
            warnings.catch_warnings(action="ignore"),
            torch.inference_mode(False),
            self.restoring(parts),
            torch.set_grad_enabled(training or self.autograd_in_eval),
            torch.compiler.set_stance("force_eager"),
            torch.backends.mkldnn.flags(enabled=False),
            torch.backends.nnpack.flags(enabled=False),
            torch.backends.opt_einsum.flags(enabled=False),
            sdpa_kernel(SDPBackend.MATH),
        ):
            wrappers.bypass(parts)
            for module in self.modules() if self._stand_ins else ():
                for name, tensor in _own_tensors(module, recurse=False):
                    setattr(module, name, self._used(tensor))
            was_training, self._training = self._training, training
            try:
                torch.backends.mha.set_fastpath_enabled(False)
                with precision.FullPrecision(widen=self._widens):
                    yield
            finally:
                torch.backends.mha.set_fastpath_enabled(fast_path)
                self._training = was_training


class InferenceTask(Task):
    """A model and an example input. Nothing trains, and the loss is a constant."""

    has_loss, packs = False, True

    def __init__(self, model: nn.Module, x: Any) -> None:
        super().__init__(model, lambda output, y: torch.zeros(()), inputs_only(x))


def _own_tensors(module: nn.Module, *, recurse: bool) -> list[tuple[str, torch.Tensor]]:
    options: dict[str, Any] = {"recurse": recurse, "remove_duplicate": recurse}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]


def _stand_ins(*roots: Any, trains: bool) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """Each frozen tensor that needs a plain float32 one in its place, and that one, by its id."""
    found, problems = {}, []
    for root in (root for root in roots if isinstance(root, nn.Module)):
        for name, tensor in _own_tensors(root, recurse=True):
            if trains and tensor.requires_grad:
                continue
            try:
                if (plain := precision.stand_in(tensor)) is not None:
                    found[id(tensor)] = tensor, plain
            except ValueError as error:
                problems.append(f"{name} {error}.")
    if problems:
        raise Problems(abridged(problems))
    return found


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


def _label(path: Sequence[Any]) -> str:
    parts = (getattr(key, "key", getattr(key, "name", getattr(key, "idx", key))) for key in path)
    return ".".join(map(str, parts)) or "0"
