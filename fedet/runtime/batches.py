"""Which rows go into which step."""

import functools
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from fedet.data.source import Source
from fedet.errors import ConfigError, DataError, FedetWarning
from fedet.program import Manifest
from fedet.runtime.blocks import blocks
from fedet.runtime.inference import rows_span
from fedet.runtime.options import FitOptions
from fedet.runtime.prefix import Features
from fedet.runtime.session import Session, draw

ORDER, NOISE = range(2)


class Batch(NamedTuple):
    """All the inputs of one training-mode call, so that it can be repeated."""

    arrays: list[np.ndarray]
    noise: list[np.ndarray]
    rows: int
    features: np.ndarray | None = None
    """What the program's frozen first layers make of the rows, if that is being kept."""


def random_stream(seed: int | None, purpose: int) -> np.random.Generator:
    """One of a seed's independent generators, for `ORDER` or for `NOISE`."""
    return np.random.default_rng(np.random.SeedSequence(seed or 0, spawn_key=[purpose]))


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
        self._size = size = options.rows(manifest)
        if manifest.ordered and options.shuffle:
            raise ConfigError(
                "This model's loss changes with the order of the rows, as when a graph's edges "
                "refer to them, so shuffling would corrupt the data. Set shuffle to false. If the "
                "rows are time steps, put the batch first and transpose inside forward."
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
        self._features: Features | None = None

    def keep_features(self, session: Session) -> None:
        """Run frozen first layers once, if examples come again and are sure to be the same."""
        if self.allowed > len(self._starts) and self._source.may_read_ahead():
            self._features = Features.within(session, self.examples, self._options.cache_bytes)

    @functools.cached_property
    def _noise(self) -> np.random.Generator:
        return random_stream(self._options.seed, NOISE)

    def __iter__(self) -> Iterator[tuple[np.ndarray, Iterable[Batch]]]:
        """The rows of each step, and its batches, which are read when they are needed."""
        options, count, number = self._options, self.examples, 0
        each, rng = self._starts.step, random_stream(options.seed, ORDER)
        # A stock program does not say which inputs have rows, and one whole batch hides it.
        shuffles = options.shuffle and not (self._manifest.is_stock and count == self._size)
        while number < self.allowed:
            order = rng.permutation(count) if shuffles else np.arange(count)
            starts = self._starts[: self.allowed - number]
            order = order[: min(len(starts) * each, self._used)]
            batches = self._read(order)
            for start in starts:
                yield order[start : start + each], islice(batches, options.accumulate)
                number += 1
            # A count of steps that ends with an epoch has no use for the batch after them.
            is_over = starts == self._starts and number not in (options.steps, options.max_steps)
            self.skipped += is_over and self._used < count and not options.drop_last

    def _read(self, rows: np.ndarray) -> Iterator[Batch]:
        """The checked batches of `rows`, each with its own dropout masks."""
        manifest, source, left = self._manifest, self._source, rows
        for batches, _ in blocks(source, rows, self._size, manifest.inputs):
            for arrays, count in batches:
                position = manifest.position(arrays, count)
                noise = draw(manifest.noise, position, self._noise) if manifest.noise else []
                own, left = left[:count], left[count:]
                features = self._features.of(own, arrays) if self._features else None
                yield Batch(arrays, noise, count, features)

    def warn_of_skipped(self) -> None:
        if self.skipped:
            message = f"The short last batch was skipped: {rows_taken(self._manifest)}."
            warnings.warn(message, FedetWarning, stacklevel=3)
