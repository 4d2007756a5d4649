"""One loaded training method and its live state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedet.errors import DataError, ProgramError
from fedet.program import Manifest, Program
from fedet.program.manifest import BUFFERS, NoiseSpec
from fedet.runtime import bindings
from fedet.runtime.lean_module import LeanModule


def draw(specs: Sequence[NoiseSpec], rows: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Fresh random inputs for a batch of ``rows``."""
    return [
        rng.random(spec.counts[rows - 1], dtype=np.float32)
        if spec.distribution == "uniform"
        else rng.standard_normal(spec.counts[rows - 1], dtype=np.float32)
        for spec in specs
    ]


class Session:
    """Runs checked batches. What it returns is native memory, valid until the next call."""

    def __init__(self, program: Program, manifest: Manifest, *, trace: bool = False) -> None:
        self._program, self._manifest, self._trace = program, manifest, trace
        self._names = [spec.name for spec in manifest.parameters]
        self._buffer_names = [spec.name for spec in manifest.buffers]
        self._load()

    @property
    def state(self) -> dict[str, np.ndarray]:
        """The live tensors: writing into them changes the model."""
        if self._generation != bindings.generation:
            self._reload()
        return self._state

    def snapshot(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in self._state.items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for name, array in self._state.items():
            array[...] = state[name]

    def forward_backward(
        self, batch: list[np.ndarray], noise: list[np.ndarray]
    ) -> list[np.ndarray]:
        """The loss and the model's outputs. Updates the buffers, and leaves the gradients."""
        buffers = [self.state[name] for name in self._buffer_names]
        method = self._manifest.method
        outputs = self._guard(lambda m: m.forward_backward(method, batch + buffers + noise))
        split = len(outputs) - len(buffers)
        for buffer, value in zip(buffers, outputs[split:], strict=True):
            buffer[...] = value
        return outputs[:split]

    def infer(
        self, method: str, batch: list[np.ndarray], noise: list[np.ndarray]
    ) -> list[np.ndarray]:
        inputs = [*batch, *self.state.values(), *noise]
        return self._guard(lambda module: module.run(method, inputs))

    def _guard(self, call: Callable[[Any], list[np.ndarray]]) -> list[np.ndarray]:
        if self._generation != bindings.generation:
            self._reload()
        try:
            return call(self.module)
        except RuntimeError as error:
            self._reload()  # A method that failed midway cannot run again.
            raise DataError(
                "ExecuTorch refused the batch. The usual cause is a label, an index or a "
                f"probability that is out of range. Its own words: {error}"
            ) from error

    def _reload(self) -> None:
        state = self.snapshot()
        self._load()
        self.restore(state)

    def _load(self) -> None:
        """Parameters only become visible as outputs, so run the method once on a dummy batch."""
        manifest, rows = self._manifest, self._manifest.min_rows
        noise = draw(manifest.noise, rows, np.random.default_rng(0))
        for least in (0, 1):
            batch = [
                np.full(spec.shape_for(rows), max(spec.sample, least), spec.dtype)
                for spec in manifest.inputs
            ]
            try:
                with bindings.quiet():
                    module = self._new_module()
                    buffers = module.run(BUFFERS, []) if self._buffer_names else []
                    buffers = [buffer.copy() for buffer in buffers]
                    module.forward_backward(manifest.method, batch + buffers + noise)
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
        native = bindings.load(self._program.to_bytes(), self._program._ptd, trace=self._trace)
        if bindings.is_lean():
            return LeanModule(native, self._names)
        from fedet.runtime.training_module import TorchModule

        return TorchModule(native, self._names)
