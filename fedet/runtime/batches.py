"""Which rows go into which step."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedet.data.batch import conform
from fedet.data.source import Source, leaves
from fedet.errors import ConfigError, DataError, FedetWarning
from fedet.program import Manifest
from fedet.runtime.inference import rows_span
from fedet.runtime.options import FitOptions
from fedet.runtime.session import draw


class Batch(NamedTuple):
    """All the inputs of one training-mode call, so that it can be repeated."""

    arrays: list[np.ndarray]
    noise: list[np.ndarray]
    rows: int


def random_streams(seed: int) -> list[np.random.Generator]:
    """Independent generators for the order of examples and for noise."""
    return [np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[i])) for i in range(2)]


def rows_taken(manifest: Manifest) -> str:
    span = rows_span(manifest.min_rows, manifest.batch_size)
    return f"a training step of this program takes {span}"


class Batches:
    """The steps of one `fit`, each as the rows of its batches.

    Attributes:
        total: The steps that the options ask for, over which the schedule runs.
        allowed: Those of them that fit into ``max_epochs``.
        skipped: The last batches so far that were too short for the program.
    """

    def __init__(self, source: Source, manifest: Manifest, options: FitOptions) -> None:
        self._source, self._manifest, self._options = source, manifest, options
        self._order, self._noise = random_streams(options.seed)
        self._size = size = options.rows(manifest)
        if manifest.ordered and options.shuffle:
            raise ConfigError(
                "This model's loss changes with the order of the rows, as when a graph's edges "
                "refer to them, so shuffling would corrupt the data. Set shuffle to false."
            )
        self.examples, least = len(source), size if options.drop_last else manifest.min_rows
        if self.examples < least:
            cause = f"drop_last needs {size}" if options.drop_last else rows_taken(manifest)
            raise DataError(f"The data has {self.examples} examples, but {cause}.")
        left = self.examples % size
        self._used = self.examples - (left if left < least else 0)
        self._starts = range(0, self._used, size * options.accumulate)
        asked = options.steps or options.epochs * len(self._starts)
        self.total = min(asked, options.max_steps or asked)
        self.allowed = min(self.total, (options.max_epochs or asked) * len(self._starts))
        self.skipped = 0

    def __iter__(self) -> Iterator[np.ndarray]:
        """The rows of each step."""
        options, count, number = self._options, self.examples, 0
        while number < self.allowed:
            order = self._order.permutation(count) if options.shuffle else np.arange(count)
            for start in self._starts:
                if number == self.allowed:
                    return
                yield order[start : min(start + self._starts.step, self._used)]
                number += 1
            # A count of steps that ends with an epoch has no use for the batch after them.
            by_steps = number in (options.steps, options.max_steps)
            self.skipped += self._used < count and not options.drop_last and not by_steps

    def read(self, rows: np.ndarray) -> Iterator[Batch]:
        """The checked batches of `rows`, each with its own dropout masks."""
        for start in range(0, len(rows), self._size):
            arrays, count = self._take(rows[start : start + self._size])
            position = self._manifest.position(arrays, count)
            yield Batch(arrays, draw(self._manifest.noise, position, self._noise), count)

    def _take(self, rows: np.ndarray) -> tuple[list[np.ndarray], int]:
        x, y = self._source.take(rows)
        return conform(leaves(x, "x") | leaves(y, "y"), self._manifest.inputs)

    def warn_of_skipped(self) -> None:
        if self.skipped:
            message = f"The short last batch was skipped: {rows_taken(self._manifest)}."
            warnings.warn(message, FedetWarning, stacklevel=3)
