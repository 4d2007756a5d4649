"""Local epochs, evaluation and prediction on one program's live weights."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.data.batch import conform, source_for
from fedet.data.names import Names
from fedet.data.source import Source, arrange, as_pair, is_table, leaves
from fedet.errors import ConfigError, DataError, FedetError, ProgramError
from fedet.program import Manifest, Program
from fedet.runtime import bindings, inference, loop
from fedet.runtime.batches import Batch, Batches, rows_taken
from fedet.runtime.metrics import Metric
from fedet.runtime.options import FitOptions, takes
from fedet.runtime.private import PoissonBatches
from fedet.runtime.record_dp import Spending
from fedet.runtime.results import EvalResult, FitResult
from fedet.runtime.session import Session, draw
from fedet.runtime.sparse import SparseTables
from fedet.runtime.state import checked_state, require_finite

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
        names: Those that tables are arranged to, where the program has none. The default is the
            names of the first table that the trainer reads.
    """

    _remembers_names = True

    def __init__(
        self,
        program: Program,
        *,
        threads: int | None = None,
        method: str | None = None,
        names: Names | None = None,
    ) -> None:
        if not isinstance(program, Program):
            raise ConfigError(
                f"Trainer takes a Program from fedet.export or fedet.load, not {program!r:.80}."
            )
        self._manifest = program.manifest_of(method)
        if not isinstance(names, Names | None):
            raise ConfigError(f"names must be a fedet.data.Names, not {names!r:.80}.")
        self._names = self._manifest.names | (names or Names()).arranged(self._manifest.names)
        if threads is not None:
            bindings.set_thread_count(threads)
        if self._manifest.is_stock and b"aten::native_dropout" in program.pte:
            raise ProgramError(_STOCK_DROPOUT)
        self._session = Session(program, self._manifest)
        self._rng = np.random.default_rng(0)
        self._fits = 0
        self._spent: list[Spending] = []
        self._outputs: tuple[np.ndarray, ...] = ()
        self._gradients: dict[str, np.ndarray] = {}

    @property
    def manifest(self) -> Manifest:
        """The names, shapes and inputs of the method that this trainer runs."""
        return self._manifest

    @property
    def names(self) -> Names:
        """The columns, targets and classes that the weights go with, as far as they are known."""
        return self._names

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """Read-only views of the live state, which follow training. `state_dict` gives copies.

        Ask again after a change of the thread count, which moves the state to new memory.
        """
        return self._session.weights

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the trainable parameters and updated buffers, by the model's own names."""
        return self._session.snapshot()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the whole state with arrays or tensors, or raise and change nothing."""
        self._session.restore(checked_state(state, self._manifest))

    def forward_backward(self, *batch: Any) -> float:
        """The loss of ``(x, y)`` in training mode. Updates buffers, and takes no step."""
        x, y = as_pair(batch or (None,))
        with contextlib.ExitStack() as stack:
            if any(map(is_table, leaves((x, y), "").values())):
                source = stack.enter_context(self._reading((x, y)))
                x, y = source.take(np.arange(len(source)))
            arrays, rows = conform(leaves(x, "x") | leaves(y, "y"), self._manifest.inputs)
            if not self._manifest.min_rows <= rows <= self._manifest.batch_size:
                raise DataError(f"The batch has {rows} rows, but {rows_taken(self._manifest)}.")
            noise = draw(self._manifest.noise, self._manifest.position(arrays, rows), self._rng)
            stack.enter_context(self._all_or_nothing())
            outputs = loop.forward_backward(self._session, Batch(arrays, noise, rows))
            gradients = self._session.gradients()
            require_finite(gradients, "The gradient of")
        outputs = outputs[:-1] if self._manifest.counts_tokens else outputs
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

    @takes(FitOptions)
    def fit(self, data: Any, **options: Any) -> FitResult:
        """Run the plain PyTorch loop with a fresh optimiser. On any error, restore the state.

        Each step's gradients go through ``transform``, the proximal term, clipping and the
        optimiser, in that order. The optimiser applies the weight decay.

        Args:
            data: A pair of arrays or tensors, or a map-style data set of ``(x, y)`` items.
            epochs: Passes over the data.
            steps: Take this many steps, over as many epochs as that needs, in place of ``epochs``.
            max_steps: Take no more steps than this. The schedule runs over those that are left.
            max_epochs: Stop early after this many passes, wherever the schedule has got to.
            should_stop: Asked between steps. Training ends, keeping its work, when it says so.
            batch_size: Up to the exported size, which is the default.
            accumulate: The batches in a step, weighted by rows. An epoch's last may have fewer.
            seed: Decides the order of the examples and the dropout masks. The default is 0 in a
                trainer's first call, 1 in its second, and so on.
            cache_bytes: The memory that may go to keeping the results of frozen first layers from
                one epoch to the next.
            record_dp: Train with DP-SGD, whose noised gradient is what the transforms get. Its
                batches are secret Poisson samples, whatever ``seed`` and ``shuffle`` say.
            transform: From `fedet.optim`, or a function of ``(gradients, step)``.
            proximal_mu: The strength of FedProx's pull to the weights that ``fit`` starts with.
                The reported loss leaves the term out.
            proximal_exclude: Names that the proximal term leaves alone.
            clip_norm: Scale the gradients down to this joint L2 norm.
            optimizer: ``"sgd"``, ``"adam"`` or ``"adamw"``, whose hyperparameters mean what they
                do in ``torch.optim``. Or one from `fedet.optim`, which brings its own.
            optimizer_state: A dict, empty at first, in which SGD's velocity or Adam's moments and
                count of steps go from this call to the next. The schedule begins again.
            lr_schedule: ``"constant"``, ``"linear"`` or ``"cosine"``, as in transformers. Or a
                function of the step's number and the number of steps, which multiplies ``lr``.
            warmup_steps: The steps over which the rate first rises from 0.
        """
        checked = FitOptions(**options)
        if checked.seed is None:
            checked.seed = self._fits
        if (kept := checked.optimizer_state) is not None:  # A failure must leave it as it was.
            checked.optimizer_state = {name: np.array(array) for name, array in kept.items()}
        with (
            self._reading(data) as source,
            bindings.thread_pool(),
            self._batches(source, checked) as batches,
        ):
            tables = SparseTables(self._session, checked)
            with tables, self._all_or_nothing(without=tables.names) as start:
                result = loop.train(self._session, batches, checked, start, tables)
        self._fits += 1
        if kept is not None:
            kept.update(checked.optimizer_state or {})
        batches.warn_of_skipped()
        return result

    def spending(self, data: Any, **options: Any) -> Spending:
        """What `fit` would spend with the same arguments, or less if ``should_stop`` ends it."""
        checked = FitOptions(**options)
        if checked.record_dp is None:
            raise ConfigError("spending needs the record_dp= that fit will get.")
        with self._reading(data) as source:
            return PoissonBatches(source, self._manifest, checked, self._spent).spending

    def gradients(
        self,
        data: Any,
        *,
        weights: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> Tensors:
        """The mean gradient of each parameter over ``data``. The state stays as it was.

        The batches run in order and in training mode, and are weighted by their rows.

        Args:
            data: As for `fit`.
            weights: Stand in for some or all of the live ones.
            batch_size: Up to the exported size, which is the default.
            seed: Decides the dropout masks.
        """
        names = [spec.name for spec in self._manifest.parameters]
        options = FitOptions(batch_size=batch_size, shuffle=False, seed=seed)
        with self._reading(data) as source, bindings.thread_pool(), np.errstate(all="ignore"):
            options.accumulate = len(source)  # So the whole epoch is one step.
            batches = Batches(source, self._manifest, options)
            ((rows, read),) = batches
            with self._session.trying(self._stand_ins(weights)):
                means = loop.mean_gradients(self._session, read, names, len(rows)).gradients
            gradients = {name: mean.copy() for name, mean in means.items()}
        require_finite(gradients, "The gradient of")
        batches.warn_of_skipped()
        return gradients

    def evaluate(
        self,
        data: Any,
        *,
        metrics: Mapping[str, Metric] | None = None,
        weights: Mapping[str, Any] | None = None,
    ) -> EvalResult:
        """The loss in eval mode, and the accuracy of a classifier.

        Args:
            data: As for `fit`.
            metrics: Functions by name. Each is called once, with what `predict` gives for all of
                ``data`` and with all of ``y``, and returns a number.
            weights: Stand in for some or all of the live ones, which stay as they are.
        """
        session, manifest, others = self._session, self._manifest, self._stand_ins(weights)
        # A stock program has only its training method, which takes no weights as inputs.
        swap = session.trying(others) if manifest.is_stock else contextlib.nullcontext()
        with self._reading(data) as source, bindings.thread_pool(), swap:
            return inference.evaluate(session, manifest, source, metrics, others)

    def predict(
        self, x: Any, *, output: str | int | None = None, weights: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """The model's output in eval mode, for any number of rows.

        Args:
            x: What the model takes, with one row per example.
            output: Which of several outputs, by position or key. The default is the first that
                has a batch axis.
            weights: Stand in for some or all of the live ones, which stay as they are.
        """
        others = self._stand_ins(weights)
        with self._reading((x,)) as source, bindings.thread_pool():
            return inference.predict(self._session, self._manifest, source, output, others)

    @contextlib.contextmanager
    def _batches(self, source: Source, options: FitOptions) -> Iterator[Batches]:
        """The steps of a `fit`. Private ones count even if it fails, since a transform saw them."""
        if options.record_dp is None:
            plain = Batches(source, self._manifest, options)
            plain.keep_features(self._session)
            yield plain
            return
        batches = PoissonBatches(source, self._manifest, options, self._spent)
        try:
            yield batches
        finally:
            if batches.taken:
                self._spent.append(dataclasses.replace(batches.spending, steps=batches.taken))

    @contextlib.contextmanager
    def _reading(self, data: Any) -> Iterator[Source]:
        """``data``, arranged to `names`. A table that works fills in those that are unknown."""
        known = self._names
        source = arrange(source_for(data, self._manifest.inputs), known)
        if not len(source):
            raise DataError("The data has no examples.")
        if self._remembers_names and source.names:
            self._names = known | source.names
        try:
            yield source
        except BaseException:
            self._names = known
            raise

    def _stand_ins(self, weights: Mapping[str, Any] | None) -> Tensors:
        return {} if weights is None else checked_state(weights, self._manifest, partial=True)

    def _starting_state(self, without: Collection[str]) -> Mapping[str, np.ndarray]:
        """The values that the live state has now, for a call that is about to change it."""
        return self._session.snapshot(without)

    @contextlib.contextmanager
    def _all_or_nothing(self, without: Collection[str] = ()) -> Iterator[Mapping[str, np.ndarray]]:
        """Restore the state if the block fails or leaves it non-finite.

        A non-finite gradient leaves a non-finite weight for good, so one look at the end does the
        work of a look at every gradient of every step. The block itself answers for the tensors
        that this goes ``without``.
        """
        start = self._starting_state(without)
        try:
            with np.errstate(all="ignore"):
                yield start
            state = self._session.state
            require_finite({n: state[n] for n in state if n not in without}, "After training,")
        except BaseException:
            self._session.restore(start)
            raise
