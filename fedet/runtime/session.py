"""One loaded training method and its live state."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import DataError, ProgramError
from fedet.program import Manifest, Program
from fedet.program.manifest import BUFFERS, CLIP, NoiseSpec
from fedet.runtime import bindings
from fedet.runtime.lean_module import LeanModule


def draw(specs: Sequence[NoiseSpec], position: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Fresh random inputs for the batch that has this `Manifest.position`."""
    return [
        rng.random(spec.counts[position], dtype=np.float32)
        if spec.distribution == "uniform"
        else rng.standard_normal(spec.counts[position], dtype=np.float32)
        for spec in specs
    ]


class Session:
    """Runs checked batches. What it returns is native memory, valid until the next call."""

    def __init__(self, program: Program, manifest: Manifest, *, trace: bool = False) -> None:
        self._program, self._manifest, self._trace = program, manifest, trace
        self._names = [spec.name for spec in manifest.parameters]
        self._buffer_names = [spec.name for spec in manifest.buffers]
        self._frozen: list[np.ndarray] = []
        if program.base and manifest.base:
            self._frozen = [*map(_as_input, program.base.tensors(manifest.base))]
        self._load()

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    @property
    def state(self) -> Tensors:
        """The live tensors: writing into them changes the model."""
        if self._generation != bindings.generation:
            self._reload()
        return self._state

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """Read-only views of `state`. They keep its memory alive, even if the method reloads."""
        state, owner = self.state, (self._program, self.module)
        return MappingProxyType({name: _view(array, owner) for name, array in state.items()})

    def snapshot(self) -> Tensors:
        return {name: array.copy() for name, array in self._state.items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Set the whole state."""
        if self._generation != bindings.generation:
            self._load()
        for name, array in self._state.items():
            array[...] = state[name]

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
            self._write(weights)
            yield
        finally:
            self._write(saved)

    def forward_backward(
        self, batch: list[np.ndarray], noise: list[np.ndarray]
    ) -> list[np.ndarray]:
        """The loss and the model's outputs. Updates the buffers, and leaves the gradients."""
        with bindings.thread_pool():
            buffers = [self.state[name] for name in self._buffer_names]
            method, inputs = self._manifest.method, batch + buffers + noise + self._last(True)
            outputs = self._guard(lambda module: module.forward_backward(method, inputs))
        split = len(outputs) - len(buffers)
        for buffer, value in zip(buffers, outputs[split:], strict=True):
            buffer[...] = value
        return outputs[:split]

    def infer(
        self,
        method: str,
        batch: list[np.ndarray],
        noise: list[np.ndarray],
        weights: Mapping[str, np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Run an eval-mode method. It reads checked ``weights`` in place of those live ones."""
        with bindings.thread_pool():
            state = self.state | {name: _as_input(a) for name, a in (weights or {}).items()}
            inputs = [*batch, *state.values(), *noise, *self._frozen]
            return self._guard(lambda module: module.run(method, inputs))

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
        with bindings.thread_pool():
            inputs = [*batch, *noise, *self.state.values(), *self._frozen, *own]
            squares, *sums = self._guard(lambda module: module.run(CLIP, inputs))
        pairs = zip(self._names, sums, strict=True)
        return squares, {name: total for name, total in pairs if name in names}

    def _last(self, active: bool) -> list[np.ndarray]:
        """The training method's last inputs: a base, and whether to compute anything."""
        return [*self._frozen, np.array(active)] if self._frozen else []

    def _write(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, array in weights.items():
            self._state[name][...] = array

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
        self._write(state)

    @bindings.thread_pool()
    def _load(self) -> None:
        """Parameters only become visible as outputs, so run the method once on a dummy batch."""
        manifest, rows = self._manifest, self._manifest.min_rows
        length = min(manifest.lengths, default=None)
        rest = draw(manifest.noise, rows - 1, np.random.default_rng(0)) + self._last(False)
        for least in (0, 1):
            batch = [
                np.full(spec.shape_for(rows, length), max(spec.sample, least), spec.dtype)
                for spec in manifest.inputs
            ]
            try:
                with bindings.quiet():
                    module = self._new_module()
                    buffers = module.run(BUFFERS, []) if self._buffer_names else []
                    buffers = [buffer.copy() for buffer in buffers]
                    module.forward_backward(manifest.method, batch + buffers + rest)
            except RuntimeError as error:
                failure = error
                continue
            live = module.parameters() | dict(zip(self._buffer_names, buffers, strict=True))
            self._state = {spec.name: live[spec.name] for spec in manifest.state}
            self.module, self._generation = module, bindings.generation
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
