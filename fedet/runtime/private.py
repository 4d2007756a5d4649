"""DP-SGD's batches and gradients: Poisson samples, clipped sums and noise."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from fedet.aliases import Tensors
from fedet.checks import all_finite
from fedet.data.batch import conform
from fedet.data.source import Source, leaves
from fedet.errors import ConfigError, FedetWarning
from fedet.program import Manifest
from fedet.program.manifest import NoiseSpec
from fedet.runtime.batches import Batch, Batches
from fedet.runtime.entropy import Entropy
from fedet.runtime.options import FitOptions
from fedet.runtime.record_dp import Spending
from fedet.runtime.session import Session, draw


class PoissonBatches(Batches):
    """The steps of a private `fit`. There are as many as without privacy, each drawn by itself.

    Attributes:
        expected: The mean number of rows in a step.
        spending: What the allowed steps spend.
        taken: How many of them have been noised so far.
    """

    def __init__(
        self, source: Source, manifest: Manifest, options: FitOptions, earlier: Sequence[Spending]
    ) -> None:
        assert options.record_dp
        if not manifest.per_example:
            raise ConfigError(
                "record_dp needs each example's gradient, which this program cannot give. Export "
                "the model again with per_example=True."
            )
        super().__init__(source, manifest, options)
        self.expected = min(self._size * options.accumulate, self.examples)
        rate = self.expected / self.examples
        self.spending = options.record_dp.spending(
            sample_rate=rate, steps=self.allowed, earlier=earlier
        )
        self._norm, self._entropy = options.record_dp.clipping_norm, Entropy()
        # An example's dropout mask depends on its place in the batch, so the masks are secret too.
        self._noise = np.random.default_rng()
        self.taken = self._left_out = 0

    def __iter__(self) -> Iterator[tuple[np.ndarray, Iterable[Batch]]]:
        """The rows of each step, which `noised_mean` reads."""
        for _ in range(self.allowed):
            yield self._entropy.sample(self.examples, self.expected), ()

    def noised_mean(self, session: Session, rows: np.ndarray, names: Sequence[str]) -> Tensors:
        """The sum of the clipped gradients of ``rows`` and the noise, over the expected size."""
        means: Tensors = {}
        for part, is_last in self._parts(session, rows, dict.fromkeys(names)):
            for name, mean in part.items():
                if name in means:
                    means[name] += mean
                else:  # The program's own memory lasts until its next call.
                    means[name] = mean if is_last else mean.copy()
        means = means or {name: np.zeros_like(session.state[name]) for name in names}
        deviation = self.spending.noise_multiplier * self._norm / self.expected
        self._entropy.add_noise([*means.values()], deviation)
        self.taken += 1
        return means

    def _parts(
        self, session: Session, rows: np.ndarray, names: Collection[str]
    ) -> Iterator[tuple[Tensors, bool]]:
        """The shares of the mean, each with whether it is known to be the last."""
        left = len(rows)
        for arrays, count in self._alike(rows):
            left -= count
            if self._manifest.clip_rows:
                noise, scale = self._masks(arrays, count), 1 / self.expected
                squares, part = session.clipped_sum(arrays, noise, names, self._norm, scale)
                if all_finite(squares):
                    yield part, not left
                    continue
            for row in range(count):
                pairs = zip(self._manifest.inputs, arrays, strict=True)
                one = [array[row : row + 1] if spec.batched else array for spec, array in pairs]
                yield self._of_one(session, one, names), False

    def _alike(self, rows: np.ndarray) -> Iterator[tuple[list[np.ndarray], int]]:
        """Checked batches. Each row in them is as it would be if it were read alone.

        Otherwise one example could change the gradients of the others, by more than one norm:
        through their padding, or through a user's function that mixes the rows of a batch.
        """
        manifest = self._manifest
        most = manifest.clip_rows or manifest.batch_size
        if not (manifest.lengths or self._source.may_draw):
            yield from (self._take(rows[i : i + most]) for i in range(0, len(rows), most))
            return
        waiting: dict[int, list[list[np.ndarray]]] = {}
        for i in range(len(rows)):
            arrays, _ = self._take(rows[i : i + 1])
            waiting.setdefault(length := manifest.position(arrays, 1), []).append(arrays)
            if len(waiting[length]) == most:
                yield self._joined(waiting.pop(length))
        yield from map(self._joined, waiting.values())

    def _take(self, rows: np.ndarray) -> tuple[list[np.ndarray], int]:
        x, y = self._source.take(rows)
        return conform(leaves(x, "x") | leaves(y, "y"), self._manifest.inputs)

    def _joined(self, examples: list[list[np.ndarray]]) -> tuple[list[np.ndarray], int]:
        pairs = zip(self._manifest.inputs, zip(*examples, strict=True), strict=True)
        return [np.concatenate(all_) if s.batched else all_[0] for s, all_ in pairs], len(examples)

    def _masks(self, arrays: list[np.ndarray], count: int) -> list[np.ndarray]:
        """The random inputs of ``count`` steps of one row."""
        at = self._manifest.position(arrays, 1)
        specs = [NoiseSpec(s.distribution, (count * s.counts[at],)) for s in self._manifest.noise]
        return draw(specs, 0, self._noise)

    def _of_one(self, session: Session, row: list[np.ndarray], names: Collection[str]) -> Tensors:
        """An error would tell that this example was drawn, so a bad gradient counts as zero."""
        session.forward_backward(row, self._masks(row, 1))
        latest = session.gradients()
        norm = math.sqrt(sum(np.square(latest[name], dtype=float).sum() for name in names))
        if not math.isfinite(norm):
            self._left_out += 1
            return {}
        for name in names:
            latest[name] *= self._norm / max(norm, self._norm) / self.expected
        return {name: latest[name] for name in names}

    def warn_of_skipped(self) -> None:
        if self._left_out:
            message = (
                "The gradients of some examples were not finite, and counted as zero. Lower lr, "
                "check the data's scale, or look for examples whose targets are all ignored."
            )
            warnings.warn(message, FedetWarning, stacklevel=3)
