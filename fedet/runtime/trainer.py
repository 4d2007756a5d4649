"""Local epochs, evaluation and prediction on one program's live weights."""

import contextlib
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fedet.checks import flag, whole
from fedet.data.batch import conform, source_for
from fedet.data.source import Source, as_pair, leaves
from fedet.errors import ConfigError, DataError, FedetError, FedetWarning, NonFiniteError
from fedet.program import Manifest, Program
from fedet.runtime import bindings, inference
from fedet.runtime.metrics import Metric, check_metrics
from fedet.runtime.options import FitOptions
from fedet.runtime.results import EvalResult, FitResult
from fedet.runtime.session import Session, draw
from fedet.runtime.state import checked_state
from fedet.runtime.updates import stepper

_STOCK_DROPOUT = (
    "This stock program has dropout, which ExecuTorch scales wrongly, cannot seed, and leaves on "
    "in evaluation. Export the model with fedet.export."
)


class Trainer:
    """Trains a program's weights as PyTorch would. Use each trainer from one thread at a time.

    Args:
        program: From `fedet.export` or `fedet.load`.
        threads: The size of ExecuTorch's thread pool, which the whole process shares. The default
            leaves it as it is: one thread a core, at first.
        method: The training method, for a stock program that has several.
    """

    def __init__(
        self, program: Program, *, threads: int | None = None, method: str | None = None
    ) -> None:
        if not isinstance(program, Program):
            raise ConfigError(
                f"Trainer takes a Program from fedet.export or fedet.load, not {program!r:.80}."
            )
        self._manifest = program._manifest(method)
        if threads is not None:
            bindings.set_thread_count(whole("threads", threads, 1, 1024))
        if self._manifest.is_stock and b"aten::native_dropout" in program.to_bytes():
            warnings.warn(_STOCK_DROPOUT, FedetWarning, stacklevel=2)
        self._session = Session(program, self._manifest)
        self._rng = np.random.default_rng(0)
        self._outputs: tuple[np.ndarray, ...] = ()
        self._gradients: dict[str, np.ndarray] = {}

    @property
    def manifest(self) -> Manifest:
        """The names, shapes and inputs of the method that this trainer runs."""
        return self._manifest

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the trainable parameters and updated buffers, by the model's own names."""
        return self._session.snapshot()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the whole state with arrays or tensors, or raise and change nothing."""
        self._session.restore(checked_state(state, self._manifest))

    def forward_backward(self, *batch: Any) -> float:
        """The loss of ``(x, y)`` in training mode. Updates buffers, and takes no step."""
        arrays, rows = self._conform(*as_pair(batch or (None,)))
        if not self._manifest.min_rows <= rows <= self._manifest.batch_size:
            raise DataError(f"The batch has {rows} rows, but {self._rows_taken()}.")
        with self._all_or_nothing():
            outputs = self._forward_backward(arrays, rows, self._rng)
            gradients = self._session.module.gradients()
            _require_finite(gradients, "The gradient of")
        self._outputs = tuple(output.copy() for output in outputs)
        self._gradients = {name: gradient.copy() for name, gradient in gradients.items()}
        return self._outputs[0].item()

    @property
    def outputs(self) -> tuple[np.ndarray, ...]:
        """The loss, then the model's outputs, of the last `forward_backward`."""
        return self._outputs

    def named_gradients(self) -> dict[str, np.ndarray]:
        """Copies of the gradients of the last `forward_backward`."""
        if not self._gradients:
            raise FedetError("There are no gradients yet. Call forward_backward first.")
        return {name: gradient.copy() for name, gradient in self._gradients.items()}

    def fit(
        self,
        data: Any,
        *,
        epochs: int = 1,
        lr: float = 0.01,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        batch_size: int | None = None,
        drop_last: bool = False,
        max_steps: int | None = None,
        optimizer: str = "sgd",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        clip_norm: float | None = None,
        proximal_mu: float = 0.0,
        proximal_exclude: Collection[str] = (),
        should_stop: Callable[[], bool] | None = None,
    ) -> FitResult:
        """Run the plain PyTorch loop with a fresh optimiser. On any error, restore the state.

        Args:
            data: A pair of arrays or tensors, or a map-style data set of ``(x, y)`` items.
            seed: Decides the order of the examples and the dropout masks.
            batch_size: Up to the exported size, which is the default.
            max_steps: Stop after this many steps, over all epochs.
            optimizer: ``"sgd"``, or ``"adamw"``, which takes ``betas`` and ``eps``. The other
                hyperparameters mean what they do in ``torch.optim``.
            clip_norm: Scale the gradients down to this joint L2 norm.
            proximal_mu: The strength of FedProx's pull to the weights that ``fit`` starts with.
                The reported loss leaves the term out.
            proximal_exclude: Names that the proximal term leaves alone.
            should_stop: Asked between steps. Training ends, keeping its work, when it says so.
        """
        manifest = self._manifest
        options = FitOptions(
            optimizer, lr, momentum, dampening, weight_decay, nesterov, betas, eps, proximal_mu,
            clip_norm,
        )  # fmt: skip
        size = manifest.batch_size if batch_size is None else batch_size
        size = whole("batch_size", size, manifest.min_rows, manifest.batch_size)
        limit = None if max_steps is None else whole("max_steps", max_steps, 1)
        order, noise = random_streams(whole("seed", seed, 0))
        if not (should_stop is None or callable(should_stop)):
            raise ConfigError(f"should_stop must be a function, not {should_stop!r}.")
        if isinstance(proximal_exclude, str) or not isinstance(proximal_exclude, Collection):
            raise ConfigError(f"proximal_exclude must hold names, not be {proximal_exclude!r}.")
        if manifest.ordered and shuffle:
            raise ConfigError(
                "This model's loss changes with the order of the rows, as when a graph's edges "
                "refer to them, so shuffling would corrupt the data. Set shuffle to false."
            )
        source = self._source(data)
        if len(source) < (size if flag("drop_last", drop_last) else manifest.min_rows):
            cause = f"drop_last needs {size}" if drop_last else self._rows_taken()
            raise DataError(f"The data has {len(source)} examples, but {cause}.")
        batches = _batches(
            len(source), size, whole("epochs", epochs, 1),
            order if flag("shuffle", shuffle) else None, drop_last,
        )  # fmt: skip
        seen = np.zeros(len(source), dtype=bool)
        total, count, steps, skipped, stopped = 0.0, 0, 0, 0, False
        with self._all_or_nothing() as start:
            state = self._session.state
            names = [spec.name for spec in manifest.parameters if spec.name not in manifest.unused]
            anchor = {name: start[name] for name in names if name not in proximal_exclude}
            step = stepper(self._session.module, names, anchor, options)
            for indices in batches:
                if len(indices) < manifest.min_rows:
                    skipped += 1
                    continue
                if stopped := bool(steps and should_stop and should_stop()):
                    break
                arrays, rows = self._conform(*source.take(indices))
                total += self._forward_backward(arrays, rows, noise)[0].item() * rows
                if self._session.state is not state:
                    raise ConfigError("The thread count changed during fit. Set it beforehand.")
                step()
                seen[indices], count, steps = True, count + rows, steps + 1
                if steps == limit:
                    break
        if skipped:
            message = f"The short last batch was skipped: {self._rows_taken()}."
            warnings.warn(message, FedetWarning, stacklevel=2)
        return FitResult(total / count, int(seen.sum()), steps, skipped, stopped)

    def evaluate(self, data: Any, *, metrics: Mapping[str, Metric] | None = None) -> EvalResult:
        """The loss in eval mode, and the accuracy of a classifier.

        Args:
            data: As for `fit`.
            metrics: Functions by name. Each is called once, with what `predict` gives for all of
                ``data`` and with all of ``y``, and returns a number.
        """
        checked = check_metrics(metrics)
        return inference.evaluate(self._session, self._manifest, self._source(data), checked)

    def predict(self, x: Any, *, output: str | int | None = None) -> np.ndarray:
        """The model's output in eval mode, for any number of rows.

        Args:
            x: What the model takes, with one row per example.
            output: Which of several outputs, by position or key. The default is the first that
                has a batch axis.
        """
        return inference.predict(self._session, self._manifest, self._source((x,)), output)

    def _source(self, data: Any) -> Source:
        source = source_for(data, self._manifest.inputs)
        if not len(source):
            raise DataError("The data has no examples.")
        return source

    def _conform(self, x: Any, y: Any) -> tuple[list[np.ndarray], int]:
        return conform(leaves(x, "x") | leaves(y, "y"), self._manifest.inputs)

    def _forward_backward(
        self, arrays: list[np.ndarray], rows: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        outputs = self._session.forward_backward(arrays, draw(self._manifest.noise, rows, rng))
        if not math.isfinite(loss := outputs[0].item()):
            raise NonFiniteError(
                f"The loss is {loss}. Lower lr, check the data's scale, or look for a batch "
                "whose targets are all ignored."
            )
        return outputs

    def _rows_taken(self) -> str:
        span = inference.rows_span(self._manifest.min_rows, self._manifest.batch_size)
        return f"a training step of this program takes {span}"

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[dict[str, np.ndarray]]:
        """Restore the state if the block fails or leaves it non-finite.

        A non-finite gradient leaves a non-finite weight for good, so one look at the end does the
        work of a look at every gradient of every step.
        """
        start = self._session.snapshot()
        try:
            with np.errstate(all="ignore"):
                yield start
            _require_finite(self._session.state, "After training,")
        except BaseException:
            self._session.restore(start)
            raise


def random_streams(seed: int) -> list[np.random.Generator]:
    """Independent generators for the order of examples and for noise."""
    return [np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[i])) for i in range(2)]


def _require_finite(tensors: Mapping[str, np.ndarray], context: str) -> None:
    for name, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise NonFiniteError(f"{context} {name} is not finite. Lower lr, or check the loss.")


def _batches(
    count: int, size: int, epochs: int, rng: np.random.Generator | None, drop_last: bool
) -> Iterator[np.ndarray]:
    for _ in range(epochs):
        order = np.arange(count) if rng is None else rng.permutation(count)
        for start in range(0, count - size + 1 if drop_last else count, size):
            yield order[start : start + size]
