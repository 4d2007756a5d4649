"""The check that every export passes: the finished program against eager PyTorch."""

import contextlib
from collections.abc import Callable, Iterable

import numpy as np

from fedet.compiler.capture.trace import trace_all
from fedet.compiler.diagnosis import first_difference
from fedet.compiler.eager import (
    STEADY,
    Arrays,
    ConstantNoise,
    in_float64,
    run_eager,
    shaken,
    with_rows,
    with_state,
)
from fedet.compiler.task import Task
from fedet.errors import FedetError, ProgramError
from fedet.program import Manifest, Program
from fedet.program.manifest import EVALUATE, PREDICT, REST, SPARSE
from fedet.runtime.bindings import quiet
from fedet.runtime.session import Session, draw

TOLERANCE = 1e-4
_ROUNDING = 2.0**-21
"""A relative nudge to the weights that stands for float32 rounding in another order."""
_PROBES, _MARGIN, _ATTEMPTS = 4, 4, 3
_WIDER = 32
"""A negligible gap may be this much wider, since PyTorch takes some means in float64."""
_NO_OPERATOR = (
    "No single operator was found to differ. Look for Python state that changes between calls of "
    "forward, or for a result that rounding alone decides."
)


class Checker:
    """Runs a program beside eager PyTorch."""

    def __init__(self, task: Task, program: Program) -> None:
        self._task, self._manifest = task, program.manifest
        self._rng = np.random.default_rng(0)
        self._diagnosed, self._load_error = False, None
        try:
            self._session = Session(program, self._manifest)
            self._exported = self._session.snapshot()
        except ProgramError as error:
            self._load_error = error.__cause__
            specs = self._manifest.state
            self._exported = {s.name: task.tensor(s.name).detach().numpy().copy() for s in specs}

    def mismatches(self, task: Task, rows: int, *, training: bool) -> list[str]:
        """What differs at ``rows``, with the exported weights or with others, in two sentences.

        Rounding can tip a ReLU or a maximum the other way, which changes gradients by far more
        than rounding. That is chance, so a difference counts only if it outlasts small nudges.
        """
        manifest, self._task = self._manifest, task
        position = manifest.position([tensor.numpy() for tensor in task.batch(rows)], rows)
        if self._load_error and rows != manifest.min_rows:  # Loading runs the smallest batch.
            return []
        for state in (self._exported, without_zeros(self._exported, manifest, self._rng)):
            for attempt in range(_ATTEMPTS):
                state = nudged(state, 1e-3, self._rng) if attempt else state
                noise = draw(
                    manifest.noise if training else manifest.eval_noise, position, self._rng
                )
                if not (found := self._compare(state, rows, noise, training)):
                    break
            if found:
                mode = "training" if training else "eval"
                length = f" of length {task.length}" if task.length else ""
                text = f"With {rows} rows{length} in {mode} mode, {found[0]}."
                text += f" In all, {len(found)} results differ." if found[1:] else ""
                return [*self._diagnose(state, rows, noise, training), text]
        return []

    def _compare(
        self, state: Arrays, rows: int, noise: list[np.ndarray], training: bool
    ) -> list[str]:
        def oracle(weights: Arrays, task: Task = self._task) -> Arrays:
            results = run_eager(task, weights, rows, noise, training=training)
            outputs = [] if training else list(results.items())[1:]
            if self._manifest.loss_only:
                results = {k: v for k, v in results.items() if not k.startswith("output ")}
            if training and self._session.methods.keys() & {SPARSE, REST}:
                results |= {f"{name}, in the quicker step": results[name] for name in results}
            return results | {f"predicted {name}": output for name, output in outputs}

        def again(amount: float) -> Arrays:
            return oracle(nudged(state, amount, self._rng), shaken(self._task, amount, self._rng))

        if self._load_error:
            return [_cannot_run(self._load_error)]
        try:
            expected = oracle(state)
        except StopIteration:
            return ["the program draws fewer random numbers than PyTorch"]
        except Exception as error:
            # Eval mode takes any number of rows, even where PyTorch has no answer to compare.
            return [] if rows < self._manifest.min_rows else [f"PyTorch fails with {error!r}"]
        try:
            with quiet():
                results = self._run(state, rows, noise, training)
        except FedetError as error:
            return [_cannot_run(error.__cause__)]
        if len(results) != len(expected):
            return ["the model has another number of outputs"]
        return differences(dict(zip(expected, results, strict=True)), expected, again)

    def pools_rightly(self, task: Task) -> bool:
        """Whether the pooled loss of two batches is PyTorch's of both at once.

        It is not where the loss relates rows to each other, as a contrastive one does.
        """
        if self._load_error:
            return False
        manifest, session, size = self._manifest, self._session, task.batch_size
        fewest = manifest.min_eval_rows
        parts, sums = (range(fewest), range(max(size - max(fewest, 2), 0), size)), []
        rows = [row for part in parts for row in part]
        try:
            with with_state(task, {}, training=False), ConstantNoise():
                expected = task.call(with_rows(task, rows).batch(len(rows)))[0].item()
            for part in parts:
                batch = [tensor.numpy() for tensor in with_rows(task, part).batch(len(part))]
                at = manifest.position(batch, len(part))
                noise = [np.full(s.counts[at], STEADY, np.float32) for s in manifest.eval_noise]
                with quiet():
                    sums.append(session.infer(EVALUATE, batch, noise)[-1].copy())
            actual = session.pooled_loss(sum(sums[1:], sums[0]), len(rows))[0]
        except Exception:  # The model takes only its own batch size.
            return False
        return bool(np.isclose(actual, expected, 10 * TOLERANCE, 1e-7, equal_nan=True))

    def _diagnose(
        self, state: Arrays, rows: int, noise: list[np.ndarray], training: bool
    ) -> list[str]:
        """The operator behind the first mismatch. It costs a trace, so later ones go without."""
        if self._diagnosed:
            return []
        self._diagnosed, task, manifest = True, self._task, self._manifest
        fewest = manifest.min_rows if training else manifest.min_eval_rows
        buffers = [spec.name for spec in manifest.buffers]
        traces = trace_all(task, range(fewest, task.batch_size + 1), buffers, training=training)
        inputs = {s.name: t.numpy() for s, t in zip(task.inputs, task.batch(rows), strict=True)}
        inputs |= {f"state {name}": array for name, array in state.items()}
        inputs |= {f"noise {i}": array for i, array in enumerate(noise)}
        trace = next(trace for trace in traces if rows in trace.graph.sizes)
        delegate = manifest.delegated_flops > 0
        found = first_difference(trace, inputs, rows, _exceeds, delegate=delegate)
        return [found or _NO_OPERATOR]

    def _run(
        self, state: Arrays, rows: int, noise: list[np.ndarray], training: bool
    ) -> list[np.ndarray]:
        session, manifest = self._session, self._manifest
        batch = [tensor.numpy() for tensor in self._task.batch(rows)]
        session.restore(state)
        if not training:
            x = batch[: len(manifest.features)]
            count = 1 + len(manifest.outputs) * (not manifest.loss_only)
            results = session.infer(EVALUATE, batch, noise)[:count]
            return results + session.infer(PREDICT, x, noise)
        results = self._with_buffers(session.forward_backward(batch, noise))
        results += session.gradients().values()
        if session.methods.keys() & {SPARSE, REST}:
            session.restore(state)
            features = None
            if REST in session.methods:  # From a batch in another order, as in a later epoch.
                pairs = zip(manifest.inputs, batch, strict=True)
                turned = [array[::-1].copy() if spec.batched else array for spec, array in pairs]
                features = session.prefix(turned)[::-1].copy()
            outputs, gradients, look_ups = session.backward_apart(batch, noise, features)
            gradients |= {name: np.zeros_like(state[name]) for name in session.tables}
            for name, index, rows_used in look_ups:
                np.add.at(gradients[name], index, rows_used)
            results += self._with_buffers(outputs)
            results += [gradients[spec.name] for spec in manifest.parameters]
        return results

    def _with_buffers(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        outputs = outputs[:-1] if self._manifest.counts_tokens else outputs
        return [*outputs, *self._session.buffers().values()]


def without_zeros(state: Arrays, manifest: Manifest, rng: np.random.Generator) -> Arrays:
    """Other weights, with no zeros, since a zero hides the gradients of the layers before it."""
    state = nudged(state, 0.05, rng)
    for spec in manifest.parameters:
        weight = state[spec.name]
        weight += (weight == 0) * rng.normal(0, 0.02, spec.shape).astype(np.float32)
    return state


def _cannot_run(cause: BaseException | None) -> str:
    return f"ExecuTorch cannot run the program ({str(cause).partition(';')[0]:.200})"


def _exceeds(actual: np.ndarray, expected: np.ndarray, tolerance: float = TOLERANCE) -> bool:
    return _distance(actual, expected) > tolerance * _scale(expected)


def differences(
    actual: Arrays, expected: Arrays, again: Callable[[float], Arrays], tolerance: float = TOLERANCE
) -> list[str]:
    """The results that differ by more than ``tolerance`` of their largest magnitude.

    Each is also allowed a few times what PyTorch differs from itself by: ``again`` reruns it from
    weights and inputs that are off by a share of themselves. Some results, such as the gradient of
    a bias before BatchNorm, are zero but for rounding. Those need only be negligible beside the
    largest.

    A result within ``tolerance`` of PyTorch's is at most that much further from the truth. Where
    PyTorch's own is too coarse to show it, that is measured against a run in float64.
    """
    gaps = {name: _distance(actual[name], expected[name]) for name in expected}
    scales = {name: _scale(array) for name, array in expected.items()}
    negligible = _ROUNDING * max(scales.values())

    def is_rounding(name: str, other: np.ndarray) -> bool:
        slack = _MARGIN * _distance(other, expected[name])
        is_tiny = gaps[name] <= negligible and (
            slack >= scales[name] or gaps[name] <= _WIDER * slack
        )
        return is_tiny or gaps[name] - tolerance * scales[name] <= slack < np.inf

    def is_accurate(name: str, finer: np.ndarray) -> bool:
        lost = _distance(actual[name], finer) - _distance(expected[name], finer)
        same_kind = np.array_equal(np.isfinite(finer), np.isfinite(expected[name]))
        return same_kind and lost <= tolerance * _scale(finer)

    suspects = [name for name in expected if gaps[name] > tolerance * scales[name]]
    for probe in range(_PROBES):
        if suspects:
            others = again(_ROUNDING)
            suspects = [name for name in suspects if not is_rounding(name, others[name])]
        if suspects and not probe:
            with contextlib.suppress(Exception):  # Not every operator or model takes float64.
                with in_float64():
                    finer = again(0)
                suspects = [name for name in suspects if not is_accurate(name, finer[name])]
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
