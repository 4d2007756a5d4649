"""DP-SGD's batches and gradients: Poisson samples, clipped sums and noise."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from fedet.aliases import Tensors
from fedet.data.source import Source
from fedet.errors import ConfigError, FedetWarning
from fedet.program import Manifest
from fedet.runtime.batches import Batch, Batches
from fedet.runtime.entropy import Entropy
from fedet.runtime.options import FitOptions
from fedet.runtime.session import Session


class PoissonBatches(Batches):
    """The steps of a private `fit`. There are as many as without privacy, each drawn by itself.

    Attributes:
        expected: The mean number of rows in a step.
        spending: What the allowed steps spend.
    """

    def __init__(self, source: Source, manifest: Manifest, options: FitOptions) -> None:
        assert options.record_dp
        if not manifest.per_example:
            raise ConfigError(
                "record_dp needs each example's gradient, which this program cannot give. Export "
                "the model again with per_example=True."
            )
        super().__init__(source, manifest, options)
        self.expected = min(self._size * options.accumulate, self.examples)
        rate = self.expected / self.examples
        self.spending = options.record_dp.spending(sample_rate=rate, steps=self.allowed)
        self._norm, self._entropy = options.record_dp.clipping_norm, Entropy()
        # An example's dropout mask depends on its place in the batch, so the masks are secret too.
        self._noise = np.random.default_rng()
        self._left_out = 0

    def __iter__(self) -> Iterator[np.ndarray]:
        for _ in range(self.allowed):
            yield self._entropy.sample(self.examples, self.expected)

    def noised_mean(self, session: Session, rows: np.ndarray, names: Sequence[str]) -> Tensors:
        """The sum of the clipped gradients of ``rows`` and the noise, over the expected size."""
        sums = {name: np.zeros_like(session.state[name]) for name in names}
        for batch in self.read(rows, 1):
            self._add_row(session, batch, sums)
        for total in sums.values():
            self._entropy.add_noise(total, self.spending.noise_multiplier * self._norm)
            total /= self.expected
        return sums

    def _add_row(self, session: Session, batch: Batch, sums: Tensors) -> None:
        """An error would tell that this example was drawn, so a bad gradient counts as zero."""
        session.forward_backward(batch.arrays, batch.noise)
        gradients = session.module.gradients()
        norm = math.sqrt(sum(np.square(gradients[name], dtype=float).sum() for name in sums))
        if not math.isfinite(norm):
            self._left_out += 1
            return
        for name, total in sums.items():
            total += gradients[name] * (self._norm / max(norm, self._norm))

    def warn_of_skipped(self) -> None:
        if self._left_out:
            message = (
                "The gradients of some examples were not finite, and counted as zero. Lower lr, "
                "check the data's scale, or look for examples whose targets are all ignored."
            )
            warnings.warn(message, FedetWarning, stacklevel=3)
