"""The check that every export passes: the finished program against eager PyTorch."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedet.compiler.eager import Arrays, run_eager
from fedet.compiler.subject import Subject
from fedet.errors import FedetError
from fedet.program import Program
from fedet.program.manifest import EVALUATE, PREDICT
from fedet.runtime.bindings import quiet
from fedet.runtime.session import Session, draw

TOLERANCE = 1e-4
_ROUNDING = 2.0**-22
"""A relative nudge to the weights that stands for float32 rounding in another order."""
_PROBES, _MARGIN, _ATTEMPTS = 3, 4, 3


class Checker:
    def __init__(self, subject: Subject, program: Program) -> None:
        self._subject, self._manifest = subject, program.manifest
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
                state = self._nudged(state, 1e-3)
            if found:
                mode = "training" if training else "eval"
                return [f"With {rows} rows in {mode} mode, {text}." for text in found]
        return []

    def _compare(self, state: Arrays, rows: int, training: bool) -> list[str]:
        noise = draw(
            self._manifest.noise if training else self._manifest.eval_noise, rows, self._rng
        )
        try:
            expected = run_eager(self._subject, state, rows, noise, training=training)
        except StopIteration:
            return ["the program draws fewer random numbers than PyTorch"]
        except Exception as error:
            # Eval mode takes any number of rows, even where PyTorch has no answer to compare.
            return [] if rows < self._manifest.min_rows else [f"PyTorch fails with {error!r}"]
        try:
            with quiet():
                runs = list(self._run(state, rows, noise, training))
        except FedetError as error:
            return [f"ExecuTorch cannot run the program ({error.__cause__})"]
        actual = {
            name: result
            for run in runs
            for name, result in zip(list(expected)[-len(run) :], run, strict=False)
            if _distance(result, expected[name]) > TOLERANCE * _scale(expected[name])
        }
        slack = dict.fromkeys(actual, 0.0)
        for _ in range(_PROBES if actual else 0):  # How far does PyTorch differ from itself?
            again = run_eager(
                self._subject, self._nudged(state, _ROUNDING), rows, noise, training=training
            )
            slack = {n: max(slack[n], _distance(again[n], expected[n])) for n in actual}
        return [
            f"{name} differs from PyTorch's by {distance:.3g}, where it reaches {scale:.3g}"
            for name, result in actual.items()
            if (distance := _distance(result, expected[name]))
            > TOLERANCE * (scale := _scale(expected[name])) + _MARGIN * slack[name]
        ]

    def _run(
        self, state: Arrays, rows: int, noise: list[np.ndarray], training: bool
    ) -> Iterator[list[np.ndarray]]:
        session, manifest = self._session, self._manifest
        batch = [tensor.numpy() for tensor in self._subject.batch(rows)]
        session.restore(state)
        if training:
            results = session.forward_backward(batch, noise)
            results += [session.state[spec.name] for spec in manifest.buffers]
            yield results + list(session.module.gradients().values())
        else:
            count = sum(spec.name.split(".")[0] == "x" for spec in manifest.inputs)
            yield session.infer(EVALUATE, batch, noise)
            yield session.infer(PREDICT, batch[:count], noise)

    def _other_weights(self) -> Arrays:
        """Weights with no zeros left, since a zero hides the gradients of the layers before it."""
        state = self._nudged(self._exported, 0.05)
        for spec in self._manifest.parameters:
            weight = state[spec.name]
            weight += (weight == 0) * self._rng.normal(0, 0.02, spec.shape).astype(np.float32)
        return state

    def _nudged(self, state: Arrays, amount: float) -> Arrays:
        def nudge(array: np.ndarray) -> np.ndarray:
            factor = 1 + amount * (2 * self._rng.random(array.shape, dtype=np.float32) - 1)
            return np.asarray(array * factor, array.dtype)

        return {n: nudge(a) if a.dtype.kind == "f" else a for n, a in state.items()}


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
