"""The `lengths` and `pad` of `export`: which inputs are sequences, and what fills them up."""

import itertools
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fedet.checks import whole
from fedet.compiler.eager import ConstantNoise, failure, with_state
from fedet.compiler.example import Example, read_example
from fedet.compiler.problems import Problems
from fedet.compiler.task import Task
from fedet.data.arrays import as_rows, leaves, map_leaves, padded
from fedet.data.batch import InputSpec
from fedet.errors import ConfigError, DataError, ExportError

_MOST_LENGTHS = 32
_MOST_COMPARED = 6
"""Finding which sequences go together runs the model once for each way to divide them in two."""
_IGNORED = -100
"""The target that PyTorch's losses leave out."""


def evened(example: Any, pad: Any) -> Any:
    """``example`` with its ragged inputs, if it has any, padded to their longest row."""
    x, y, names = read_example(example)
    given = leaves(x, "x") | leaves(y, "y")
    try:
        rows = {n: as_rows(n, v) for n, v in given.items() if not isinstance(v, torch.Tensor)}
        if not (ragged := {name: each for name, each in rows.items() if each.dtype == object}):
            return example
        length = max(len(row) for each in ragged.values() for row in each)
        values = _by_name(pad, given)
        for name, each in ragged.items():
            fill = values.get(name, _usual_pad(name, max(each, key=len).dtype.name))
            given[name] = padded(name, each, length, fill or 0)
    except DataError as error:
        raise ExportError(f"The example cannot be read. {error}") from error
    x, y = (map_leaves(lambda name, _: given[name], *side) for side in ((x, "x"), (y, "y")))
    return Example(x, y, names)


def vary_lengths(task: Task, lengths: Any, pad: Any) -> None:
    """Mark the task's sequences, and bring its example to the greatest length."""
    if lengths is None:
        if pad is not None:
            raise ConfigError("pad has no effect without lengths, such as lengths=[32, 64, 128].")
        return
    if not isinstance(lengths, Iterable) or isinstance(lengths, str):
        raise ConfigError(f"lengths is {lengths!r:.80}, but must be a list such as [32, 64, 128].")
    sizes = tuple(sorted({whole("Each of lengths", length, 1) for length in lengths}))
    if not 0 < len(sizes) <= _MOST_LENGTHS:
        raise ConfigError(
            f"lengths has {len(sizes)} sizes, but takes 1 to {_MOST_LENGTHS}, since each is "
            "compiled apart. A batch is padded to the next one, so a few are enough."
        )
    values = _pad_values(task.inputs, pad)
    task.inputs = [
        replace(spec, lengths=sizes, pad=values[spec.name]) if spec.name in values else spec
        for spec in task.inputs
    ]
    ends = {length: task.at_length(length) for length in (sizes[0], sizes[-1])}
    for length, each in ends.items():
        error = failure(task, each.batch(task.batch_size))
        if error and not failure(task, task.batch(task.batch_size)):
            raise ExportError(
                f"PyTorch fails with {error!r:.200} once axis 1 of {list(values)} has length "
                f"{length}. If one of those is no sequence, say so as in pad={{'y': None}}."
            ) from error
    # A program is loaded by running its shortest length on the samples.
    pairs = zip(_aligned(ends[sizes[-1]]), ends[sizes[0]].inputs, strict=True)
    task.inputs = [replace(spec, sample=shortest.sample) for spec, shortest in pairs]
    task.example = ends[sizes[-1]].example


def _pad_values(inputs: Sequence[InputSpec], pad: Any) -> dict[str, float]:
    """What fills each sequence. Those are the inputs that `pad` names, or as long as the first."""
    specs = {spec.name: spec for spec in inputs if spec.batched and len(spec.shape) > 1}
    given = _by_name(pad, specs)
    specs = {name: spec for name, spec in specs.items() if given.get(name, 0) is not None}
    if not specs:
        raise ExportError("lengths is for axis 1 of the inputs, but no input has such an axis.")
    length = next(iter(specs.values())).shape[1]
    return {
        name: given.get(name, _usual_pad(name, spec.dtype))
        for name, spec in specs.items()
        if name in given or spec.shape[1] == length
    }


def _usual_pad(name: str, dtype: str) -> int:
    is_target = name.split(".")[0] == "y" or name.endswith(".labels")
    is_class = dtype in ("int16", "int32", "int64") and not name.endswith("mask")
    return _IGNORED if is_target and is_class else 0


def _by_name(pad: Any, inputs: Collection[str]) -> dict[str, Any]:
    """The user's ``pad``, under the full names of the inputs."""
    if pad is not None and not isinstance(pad, Mapping):
        raise ConfigError(f"pad is {pad!r:.80}, but must be a dict such as {{'x': 0, 'y': -100}}.")
    values: dict[str, Any] = {}
    for key, value in (pad or {}).items():
        names = [name for name in inputs if key in (name, name.partition(".")[2])]
        if not names or not isinstance(value, numbers.Real | None):
            raise ConfigError(
                f"pad has {key!r}: {value!r:.40}, but must give numbers to some of {list(inputs)}."
            )
        kind: Any = int if isinstance(value, numbers.Integral) else float
        values |= dict.fromkeys(names, None if value is None else kind(value))
    return values


def _aligned(task: Task) -> list[InputSpec]:
    """The inputs, where each sequence names the first that PyTorch needs to be equally long.

    Tokens and their labels are such a pair, and a text and its translation are not.
    """
    names, half = [spec.name for spec in task.inputs if spec.lengths], _halved(task)

    def runs(longer: Collection[str]) -> bool:
        example = half.example | {name: task.example[name] for name in longer}
        return not failure(task, [tensor.clone() for tensor in example.values()])

    if not 1 < len(names) <= _MOST_COMPARED or not runs(()):
        return task.inputs
    groups = (g for n in range(1, len(names)) for g in itertools.combinations(names[1:], n))
    free = [group for group in groups if runs(group) and runs({*names} - {*group})]
    firsts = {
        name: next(other for other in names if all((name in g) == (other in g) for g in free))
        for name in names
    }
    return [
        spec if firsts.get(spec.name) == spec.name else replace(spec, like=firsts.get(spec.name))
        for spec in task.inputs
    ]


def _halved(task: Task) -> Task:
    return task.at_length((task.length + 1) // 2)


def at_each_length(task: Task) -> list[Task]:
    """From the longest."""
    lengths = next((spec.lengths for spec in task.inputs if spec.lengths), None)
    return [task.at_length(length) for length in reversed(lengths)] if lengths else [task]


def require_ignored_padding(task: Task) -> None:
    """Compare a shortened example with the same, padded. Raise `Problems` if the results differ.

    A further output that differs, such as a recurrent layer's last state, is only withheld.
    """
    if (task.length or 0) < 2:
        return
    for short in (_halved(task), *at_each_length(task)[1:]):
        if not failure(task, short.batch(task.batch_size)):  # It need take only the given lengths.
            break
    else:
        return
    filled = short.batch(task.batch_size)
    for i, spec in enumerate(task.inputs):
        if spec.pad is not None:
            rest = filled[i].new_full(spec.shape, spec.pad)[:, filled[i].shape[1] :]
            filled[i] = torch.cat([filled[i], rest], 1)
    try:
        expected, outputs = _results(task, short.batch(task.batch_size))
    except Exception:
        return
    try:
        actual = _results(task, filled)[0]
    except Exception as error:
        change = f"makes PyTorch fail with {error!r:.160}"
    else:
        changed = [name for name in expected if _differs(actual.get(name), expected[name])]
        task.unpadded = [name for name in outputs[1:] if f"output {name}" in changed]
        if not (changed := [n for n in changed if n.removeprefix("output ") not in task.unpadded]):
            return
        change = f"changes the example's {changed[0]}"
    values = {spec.name: spec.pad for spec in task.inputs if spec.lengths}
    raise Problems(
        [
            f"Padding with {values} {change}, so a result would depend on the other examples in "
            "its batch. Have the model and the loss mask the padding, or give other values as "
            "pad=. Or else bring the examples to one length yourself, and leave lengths out."
        ]
    )


def _results(task: Task, batch: list[torch.Tensor]) -> tuple[dict[str, torch.Tensor], list[str]]:
    """What a step and an evaluation give, and the names of the outputs among that."""
    with with_state(task, {}, training=True), ConstantNoise():
        loss = task.call([tensor.clone() for tensor in batch])[0]
        gradients = torch.autograd.grad(loss, [*task.parameters.values()], materialize_grads=True)
    results = {"loss": loss, "gradient": torch.cat([g.to_dense().flatten() for g in gradients])}
    with with_state(task, {}, training=False), ConstantNoise():
        results["loss in eval mode"], outputs = task.call(batch)
    results |= {f"output {name}": output for name, output in outputs.items()}
    return {name: tensor.detach().float() for name, tensor in results.items()}, list(outputs)


def _differs(padded: torch.Tensor | None, plain: torch.Tensor) -> bool:
    """Whether ``padded`` begins otherwise than ``plain``, along each axis."""
    if padded is None or padded.dim() != plain.dim():
        return True
    padded = padded[tuple(map(slice, plain.shape))]
    if padded.shape != plain.shape:
        return True
    gap = torch.where(plain.isfinite(), padded - plain, 0).norm()
    return (
        not gap <= (1e-3 if plain.numel() > 1 else 1e-4) * plain.nan_to_num(0, 0, 0).norm() + 1e-8
    )
