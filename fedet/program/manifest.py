"""What a program says about itself. docs/formats.md describes the stored form."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fedet.data.batch import InputSpec, names_in
from fedet.data.names import Names
from fedet.errors import ProgramError
from fedet.program.base import BaseSpec, BaseTensor

FORMAT = 3
"""The format that is written. An older one lacks some keys, which then have their defaults."""

# The methods of a program that fedet exported.
TRAIN = "forward"
EVALUATE = "fedet_evaluate"
PREDICT = "fedet_predict"
POOL = "fedet_pool"
CLIP = "fedet_clip"
SPARSE = "fedet_sparse"
TABLES = "fedet_tables"
PREFIX = "fedet_prefix"
REST = "fedet_rest"
BUFFERS = "fedet_buffers"
MANIFEST = "fedet_manifest"
LABELS = "fedet_labels"
SGD = "fedet_sgd"
ADAM = "fedet_adam"
SETTINGS = {
    SGD: ("step", "lr", "weight_decay", "momentum", "dampening", "nesterov"),
    ADAM: ("step", "lr", "weight_decay", "beta1", "beta2", "eps", "decoupled"),
}
"""What the first input of each optimiser's method holds."""

# ExecuTorch's own description of a training method; the method's name follows the prefix.
GRADIENTS_INDEX = "__et_training_gradients_index_"
PARAMETERS_INDEX = "__et_training_parameters_index_"
PARAMETER_NAMES = "__et_training_fqn_"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor of the state: a trainable parameter, or a buffer that training updates."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool


@dataclass(frozen=True)
class StateEntry:
    """An entry of ``model.state_dict()``. ``source`` is its state tensor, or None if frozen."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    source: str | None


@dataclass(frozen=True)
class NoiseSpec:
    """A flat float32 input of random numbers. `Manifest.position` finds a batch's count."""

    distribution: str
    counts: tuple[int, ...]


@dataclass(frozen=True)
class OutputSpec:
    """An output of the model in eval mode. ``axis`` is the one that grows with the batch."""

    name: str
    axis: int | None


@dataclass(frozen=True)
class Rounding:
    """What quantising the frozen weights did on the example.

    ``cosine`` is that between the gradients of all parameters before and after.
    """

    loss_before: float
    loss_after: float
    cosine: float

    def __str__(self) -> str:
        return (
            f"the loss went from {self.loss_before:.4g} to {self.loss_after:.4g}, and the "
            f"gradients kept a cosine of {self.cosine:.4f}"
        )


@dataclass(frozen=True)
class Manifest:
    """The tensors, inputs and limits of one training method.

    The method takes ``inputs``, then ``buffers``, then ``noise``, then the tensors of a ``base``.
    It returns the loss, the model's outputs and the new buffers, then a gradient for each of
    ``parameters``, then the parameters.
    """

    method: str
    batch_size: int
    inputs: tuple[InputSpec, ...]
    state: tuple[TensorSpec, ...]
    state_dict: tuple[StateEntry, ...]
    min_rows: int = 1
    """The fewest rows that a training step accepts."""
    min_eval_rows: int = 1
    ordered: bool = False
    """Whether other inputs refer to the rows by position, so that they cannot be shuffled."""
    unused: tuple[str, ...] = ()
    """Parameters that the loss does not reach. As in PyTorch, no optimiser moves them."""
    variances: tuple[str, ...] = ()
    noise: tuple[NoiseSpec, ...] = ()
    eval_noise: tuple[NoiseSpec, ...] = ()
    outputs: tuple[OutputSpec, ...] = ()
    accuracy: bool = False
    """Whether evaluation also returns a classifier's hits and its number of targets."""
    logits: bool = False
    """Whether that classifier gives a logit for each target of 0 or 1."""
    flops: int = 0
    """Floating-point operations of a full step."""
    delegated_flops: int = 0
    delegate_bytes: int = 0
    """An upper estimate of the scratch memory that XNNPACK needs for a step."""
    versions: dict[str, str] = field(default_factory=dict)
    """The packages that made the program. Empty for one that fedet did not export."""
    base: BaseSpec | None = None
    """The frozen weights, if they are mapped from the file and not constants of the methods."""
    rounding: Rounding | None = None
    loss_only: bool = False
    """Whether training and evaluation leave out the model's outputs. Prediction has them."""
    counts_tokens: bool = False
    """Whether training and evaluation return, after the outputs, how many targets the loss has."""
    pooled: bool = False
    """Whether evaluation ends with sums over the batch, from whose totals `POOL` gives the loss."""
    per_example: bool = False
    """Whether each example has a gradient of its own, as DP-SGD needs."""
    clip_rows: int | None = None
    """The most rows that the method `CLIP` takes. Without it, DP-SGD runs one row at a time."""

    @property
    def lengths(self) -> tuple[int, ...]:
        """The sizes that the sequence axis may have, if it varies."""
        return next((spec.lengths for spec in self.inputs if spec.lengths), ())

    def position(self, batch: Sequence[np.ndarray], rows: int) -> int:
        """Where the size of a checked batch stands in a `NoiseSpec`'s counts."""
        for spec, array in zip(self.inputs, batch, strict=False):
            if spec.lengths:
                return spec.lengths.index(array.shape[1]) * self.batch_size + rows - 1
        return rows - 1

    @cached_property
    def parameters(self) -> tuple[TensorSpec, ...]:
        """The trainable tensors of the state."""
        return tuple(spec for spec in self.state if spec.trainable)

    @cached_property
    def names(self) -> Names:
        """Those of the table that the program was exported on. Empty if that was arrays."""
        return names_in(self.inputs)

    @property
    def buffers(self) -> tuple[TensorSpec, ...]:
        """The tensors of the state that a step updates without a gradient."""
        return tuple(spec for spec in self.state if not spec.trainable)

    @property
    def features(self) -> tuple[InputSpec, ...]:
        """The inputs that the model itself takes. They come before the targets."""
        return tuple(spec for spec in self.inputs if spec.name.split(".")[0] == "x")

    @property
    def target_name(self) -> str | None:
        """What the targets are called in a file of examples, if the program takes any."""
        return None if self.features == self.inputs else "y"

    @property
    def is_stock(self) -> bool:
        """Whether ExecuTorch's own recipe made the program, and not `fedet.export`."""
        return not self.versions

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        try:
            fields = json.loads(text, object_hook=_with_tuples)
            version = fields.pop("format")
            if version > FORMAT:
                raise ProgramError(
                    f"The program has manifest format {version}, and this fedet reads up to "
                    f"{FORMAT}. Upgrade fedet."
                )
            for key, kind in _RECORDS.items():
                fields[key] = tuple(kind(**item) for item in fields[key])
            if base := fields.get("base"):
                tensors = tuple(BaseTensor(**item) for item in base["tensors"])
                fields["base"] = BaseSpec(**base | {"tensors": tensors})
            if rounding := fields.get("rounding"):
                fields["rounding"] = Rounding(**rounding)
            return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ProgramError(
                f"The manifest is unreadable ({error!r}). Upgrade fedet here, or export again."
            ) from error


_RECORDS = {
    "inputs": InputSpec,
    "state": TensorSpec,
    "state_dict": StateEntry,
    "noise": NoiseSpec,
    "eval_noise": NoiseSpec,
    "outputs": OutputSpec,
}


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
