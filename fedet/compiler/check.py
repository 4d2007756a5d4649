"""The check that every export passes: the finished program against eager PyTorch."""

from collections.abc import Callable, Iterable

import numpy as np

from fedet.compiler.eager import Arrays, run_eager
from fedet.compiler.task import Task
from fedet.errors import FedetError
from fedet.program import Program
from fedet.program.manifest import EVALUATE, PREDICT
from fedet.runtime.bindings import quiet
from fedet.runtime.session import Session, draw

TOLERANCE = 1e-4
ROUNDING = 2.0**-21
"""A relative nudge to the weights that stands for float32 rounding in another order."""
_PROBES, _MARGIN, _ATTEMPTS = 4, 4, 3


class Checker:
    def __init__(self, task: Task, program: Program) -> None:
        self._task, self._manifest = task, program.manifest
        self._session = Session(program, self._manifest)
        self._rng = np.random.default_rng(0)
        self._exported = self._session.snapshot()

    def mismatches(self, rows: int, *, training: bool) -> list[str]:
        """What differs at ``rows``, with the exported weights or with others.

        Rounding can tip a ReLU or a maximum the other way, which changes gradients by far more
        than rounding. That is chance, so a difference counts only if it outlasts small nudges.
        """
        for state in (self._exported, self._other_weights()):
            for _ in range(_ATTEMPTS):
                if not (found := self._compare(state, rows, training)):
                    break
                state = nudged(state, 1e-3, self._rng)
            if found:
                mode = "training" if training else "eval"
                return [f"With {rows} rows in {mode} mode, {text}." for text in found]
        return []

    def _compare(self, state: Arrays, rows: int, training: bool) -> list[str]:
        manifest = self._manifest
        noise = draw(manifest.noise if training else manifest.eval_noise, rows, self._rng)

        def oracle(weights: Arrays) -> Arrays:
            results = run_eager(self._task, weights, rows, noise, training=training)
            outputs = [] if training else list(results.items())[1:]
            return results | {f"predicted {name}": output for name, output in outputs}

        try:
            expected = oracle(state)
        except StopIteration:
            return ["the program draws fewer random numbers than PyTorch"]
        except Exception as error:
            # Eval mode takes any number of rows, even where PyTorch has no answer to compare.
            return [] if rows < manifest.min_rows else [f"PyTorch fails with {error!r}"]
        try:
            with quiet():
                results = self._run(state, rows, noise, training)
        except FedetError as error:
            return [f"ExecuTorch cannot run the program ({error.__cause__})"]
        if len(results) != len(expected):
            return ["the model has another number of outputs"]
        actual = dict(zip(expected, results, strict=True))
        return differences(actual, expected, lambda: oracle(nudged(state, ROUNDING, self._rng)))

    def _run(
        self, state: Arrays, rows: int, noise: list[np.ndarray], training: bool
    ) -> list[np.ndarray]:
        session, manifest = self._session, self._manifest
        batch = [tensor.numpy() for tensor in self._task.batch(rows)]
        session.restore(state)
        if not training:
            features = batch[: len(manifest.features)]
            results = session.infer(EVALUATE, batch, noise)[: 1 + len(manifest.outputs)]
            return results + session.infer(PREDICT, features, noise)
        results = session.forward_backward(batch, noise)
        results += [session.state[spec.name] for spec in manifest.buffers]
        return results + list(session.module.gradients().values())

    def _other_weights(self) -> Arrays:
        """Weights with no zeros left, since a zero hides the gradients of the layers before it."""
        state = nudged(self._exported, 0.05, self._rng)
        for spec in self._manifest.parameters:
            weight = state[spec.name]
            weight += (weight == 0) * self._rng.normal(0, 0.02, spec.shape).astype(np.float32)
        return state


def differences(
    actual: Arrays, expected: Arrays, again: Callable[[], Arrays], tolerance: float = TOLERANCE
) -> list[str]:
    """The results that differ by more than ``tolerance`` of their largest magnitude.

    Each is also allowed a few times what PyTorch differs from itself by: ``again`` reruns it from
    weights that are off by `ROUNDING`. Some results, such as the gradient of a bias before
    BatchNorm, are zero but for rounding. Those need only be negligible beside the largest result.
    """
    gaps = {name: _distance(actual[name], expected[name]) for name in expected}
    scales = {name: _scale(array) for name, array in expected.items()}
    negligible = ROUNDING * max(scales.values())

    def is_rounding(name: str, other: np.ndarray) -> bool:
        slack = _MARGIN * _distance(other, expected[name])
        is_zero = slack >= scales[name] and gaps[name] <= negligible
        return is_zero or gaps[name] - tolerance * scales[name] <= slack < np.inf

    suspects = [name for name in expected if gaps[name] > tolerance * scales[name]]
    for _ in range(_PROBES):
        if suspects:
            others = again()
            suspects = [name for name in suspects if not is_rounding(name, others[name])]
    return [
        f"{name} differs from PyTorch's by {gaps[name]:.3g}, where it reaches {scales[name]:.3g}"
        for name in suspects
    ]


def nudged(state: Arrays, amount: float, rng: np.random.Generator) -> Arrays:
    """``state`` with each float off by up to ``amount`` of itself."""

    def nudge(array: np.ndarray) -> np.ndarray:
        factor = 1 + amount * (2 * rng.random(array.shape, dtype=np.float32) - 1)
        return np.asarray(array * factor, array.dtype)

    return {name: nudge(a) if a.dtype.kind == "f" else a for name, a in state.items()}


def _scale(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0))


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference. Where PyTorch's own result is NaN, any result passes."""
    if actual.squeeze().shape != expected.squeeze().shape:
        return np.inf
    actual = actual.reshape(expected.shape)
    differs = (actual != expected) & ~np.isnan(expected)
    gaps = np.abs(actual[differs].astype(np.float64) - expected[differs])
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def sizes_to_check(groups: Iterable[tuple[int, ...]]) -> list[int]:
    """The two smallest and the largest of the batch sizes that each trace covers."""
    return sorted({size for sizes in groups for size in (*sizes[:2], sizes[-1])}, reverse=True)
