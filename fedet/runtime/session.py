"""One loaded training method and its live state."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import DataError, ProgramError
from fedet.program import Manifest, Program
from fedet.program.manifest import BUFFERS, CLIP, POOL, PREFIX, REST, SGD, SPARSE, TABLES, NoiseSpec
from fedet.runtime import bindings
from fedet.runtime.lean_module import LeanModule

LookUps = list[tuple[str, np.ndarray, np.ndarray]]
"""For each use of a table: its name, the numbers of the rows used, and a gradient for each."""


def draw(specs: Sequence[NoiseSpec], position: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Fresh random inputs for the batch that has this `Manifest.position`."""
    return [
        rng.random(spec.counts[position], dtype=np.float32)
        if spec.distribution == "uniform"
        else rng.standard_normal(spec.counts[position], dtype=np.float32)
        for spec in specs
    ]


class Session:
    """Runs checked batches. What it returns is native memory, valid until the next call.

    Attributes:
        methods: The signatures of those that `fedet.export` wrote.
        has_optimizers: Whether the program can step its own weights.
        optimizer_states: Memory that those methods may use again, by the method's name.
        tables: For each look-up that `backward_apart` returns, the name of its table.
    """

    def __init__(self, program: Program, manifest: Manifest, *, trace: bool = False) -> None:
        self._program, self.manifest, self._trace = program, manifest, trace
        self._names = [spec.name for spec in manifest.parameters]
        self._buffer_names = [spec.name for spec in manifest.buffers]
        self._frozen: list[np.ndarray] = []
        if program.base and manifest.base:
            self._frozen = [*map(_as_input, program.base.tensors(manifest.base))]
        self.methods = methods = {} if manifest.is_stock else program.signatures
        self.has_optimizers = SGD in methods
        self.optimizer_states: dict[str, list[np.ndarray]] = {}
        self.tables = [*map(str, methods[TABLES].outputs)] if TABLES in methods else []
        self._dense = [name for name in self._names if name not in self.tables]
        self._load()

    @property
    def state(self) -> Tensors:
        """The live tensors: writing into them changes the model."""
        if self._generation != bindings.generation:
            self._reload()
        return self._state

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """Read-only views of `state`. They keep its memory alive, even if the method reloads."""
        if self._generation != bindings.generation:
            self._reload()
        return self._weights

    def gradients(self) -> Tensors:
        """Those of the last `forward_backward`, in the program's memory."""
        # A program that has optimisers writes them to the same tensors on every branch.
        return self._gradients if self.has_optimizers else self.module.gradients()

    def snapshot(self, without: Collection[str] = ()) -> Tensors:
        return {name: array.copy() for name, array in self._state.items() if name not in without}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Set the tensors that ``state`` has."""
        live = self.state
        for name, array in state.items():
            live[name][...] = array

    def buffers(self) -> Tensors:
        """Copies of the buffers."""
        return {name: self._state[name].copy() for name in self._buffer_names}

    @contextlib.contextmanager
    def trying(self, weights: Mapping[str, np.ndarray]) -> Iterator[None]:
        """Put ``weights`` in place, and afterwards restore them and the buffers.

        The training method reads its parameters from its own arena, so this has to copy them.
        """
        saved = self.buffers() | {name: self._state[name].copy() for name in weights}
        try:
            self.restore(weights)
            yield
        finally:
            self.restore(saved)

    def forward_backward(
        self, batch: list[np.ndarray], noise: list[np.ndarray]
    ) -> list[np.ndarray]:
        """The loss and the model's outputs. Updates the buffers, and leaves the gradients."""
        with bindings.thread_pool():
            buffers = [self.state[name] for name in self._buffer_names]
            method, inputs = self.manifest.method, batch + buffers + noise + self._last(True)
            outputs = self._guard(lambda module: module.forward_backward(method, inputs))
        return self._keep_buffers(outputs)

    def prefix(self, batch: list[np.ndarray]) -> np.ndarray:
        """What the frozen first layers make of each row."""
        return self.run(PREFIX, batch, lambda: self._frozen, PREFIX)[0]

    def backward_apart(
        self, batch: list[np.ndarray], noise: list[np.ndarray], features: np.ndarray | None = None
    ) -> tuple[list[np.ndarray], Tensors, LookUps]:
        """The results of `forward_backward`, the gradients of all but `tables`, and look-ups.

        It is a step from the ``features`` of `prefix`, or else that for a program with `tables`.
        """

        def weights() -> list[np.ndarray]:
            return [*self._frozen, *(self._state[name] for name in self._names)]

        method, given = (SPARSE, batch) if features is None else (REST, [*batch, features])
        buffers = [self._state[name] for name in self._buffer_names]
        results = self.run(method, given + buffers + noise, weights, method)
        rows = len(results) - 2 * len(self.tables)
        dense = rows - len(self._dense)
        return (
            self._keep_buffers(results[:dense]),
            dict(zip(self._dense, results[dense:rows], strict=True)),
            list(zip(self.tables, results[rows::2], results[rows + 1 :: 2], strict=True)),
        )

    def infer(
        self,
        method: str,
        batch: list[np.ndarray],
        noise: list[np.ndarray],
        weights: Mapping[str, np.ndarray] | None = None,
        key: object = None,
    ) -> list[np.ndarray]:
        """Run an eval-mode method. It reads checked ``weights`` in place of those live ones.

        Calls that have the same ``key`` promise that the weights hold still between them.
        """

        def rest() -> list[np.ndarray]:
            state = self._state | {name: _as_input(a) for name, a in (weights or {}).items()}
            return [*state.values(), *noise, *self._frozen]

        return self.run(method, batch, rest, None if noise else key)

    def run(
        self,
        method: str,
        inputs: list[np.ndarray],
        rest: Callable[[], list[np.ndarray]] = list,
        key: object = None,
    ) -> list[np.ndarray]:
        """Run a method on ``inputs`` and then the ``rest``.

        Passing a tensor takes microseconds, and ExecuTorch keeps an omitted input. So the rest is
        left out if the method's last call had the same ``key``. The caller keeps its memory alive.
        """

        def call(module: Any) -> list[np.ndarray]:
            is_known = key is not None and self._keys.pop(method, None) is key
            results = module.run(method, inputs if is_known else inputs + rest())
            self._keys[method] = key
            return results

        with bindings.thread_pool():
            return self._guard(call)

    def pooled_loss(self, sums: np.ndarray, rows: int) -> tuple[float, float]:
        """The loss of all the ``rows`` behind evaluation's ``sums``, and what it is a mean over."""
        loss, weight = self.run(POOL, [sums.astype(np.float32), np.array(rows, np.float32)])
        return loss.item(), weight.item()

    def clipped_sum(
        self,
        batch: list[np.ndarray],
        noise: list[np.ndarray],
        names: Collection[str],
        norm: float,
        scale: float,
    ) -> tuple[np.ndarray, Tensors]:
        """Each row's squared norm over ``names``, and the clipped sum times ``scale``."""
        counted = [[name in names] for name in self._names]
        own = [np.array(values, np.float32) for values in ([norm], [scale], counted)]
        squares, *sums = self.run(
            CLIP, batch + noise, lambda: [*self._state.values(), *self._frozen, *own]
        )
        pairs = zip(self._names, sums, strict=True)
        return squares, {name: total for name, total in pairs if name in names}

    def _last(self, active: bool) -> list[np.ndarray]:
        """The training method's last inputs: a base, and whether to compute anything."""
        return [*self._frozen, np.array(active)] if self._frozen else []

    def _keep_buffers(self, results: list[np.ndarray]) -> list[np.ndarray]:
        """Take the new buffers off the end of ``results``."""
        split = len(results) - len(self._buffer_names)
        for name, value in zip(self._buffer_names, results[split:], strict=True):
            self._state[name][...] = value
        return results[:split]

    def _guard(self, call: Callable[[Any], list[np.ndarray]]) -> list[np.ndarray]:
        if self._generation != bindings.generation:
            self._reload()
        if self._program.base:
            self._program.base.require_unchanged()
        try:
            return call(self.module)
        except RuntimeError as error:
            self._reload()  # A method that failed midway cannot run again.
            raise DataError(
                "ExecuTorch refused the batch. The usual cause is a label, an index or a "
                f"probability that is out of range. Its own words: {error}"
            ) from error

    def _reload(self) -> None:
        state = {name: _view(array, self.module) for name, array in self._state.items()}
        self._load()
        self.restore(state)

    def _load(self) -> None:
        """Parameters only become visible as outputs, so run the method once on a dummy batch."""
        manifest, rows = self.manifest, self.manifest.min_rows
        length = min(manifest.lengths, default=None)
        rest = draw(manifest.noise, rows - 1, np.random.default_rng(0)) + self._last(False)
        for least in (0, 1):
            batch = [
                np.full(spec.shape_for(rows, length), max(spec.sample, least), spec.dtype)
                for spec in manifest.inputs
            ]
            try:
                with bindings.thread_pool(), bindings.quiet():
                    module, generation = self._new_module(), bindings.generation
                    buffers = module.run(BUFFERS, []) if self._buffer_names else []
                    buffers = [buffer.copy() for buffer in buffers]
                    module.forward_backward(manifest.method, batch + buffers + rest)
            except RuntimeError as error:
                failure = error
                continue
            live = module.parameters() | dict(zip(self._buffer_names, buffers, strict=True))
            self._state = {spec.name: live[spec.name] for spec in manifest.state}
            owner = self._program, module
            self._weights = MappingProxyType({n: _view(a, owner) for n, a in self._state.items()})
            self.module, self._generation = module, generation
            self._gradients: Tensors = module.gradients()
            self._keys: dict[str, object] = {}
            return
        raise ProgramError(
            f"ExecuTorch cannot run method {manifest.method!r} ({failure}). The file is damaged, "
            "needs a kernel that this runtime lacks, or keeps its weights in a .ptd file. Name "
            "that with data= or --data."
        ) from failure

    def _new_module(self) -> Any:
        native = bindings.load(self._program.pte, self._program.ptd, trace=self._trace)
        if bindings.is_lean():
            return LeanModule(native, self._names)
        from fedet.runtime.training_module import TorchModule

        return TorchModule(native, self._names)


def _view(array: np.ndarray, owner: object, *, writable: bool = False) -> np.ndarray:
    """The memory of ``array``, in an array that keeps ``owner`` alive."""
    interface = array.__array_interface__
    interface["data"] = interface["data"][0], not writable
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _as_input(array: np.ndarray) -> np.ndarray:
    """The bindings want a writable array, though no method writes to the weights that it takes."""
    return array if array.flags.writeable else _view(array, array, writable=True)
