"""The server's sum of masked replies, under either kind of masks. It holds one update's memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import StateError
from fedet.privacy import masks
from fedet.privacy.masks import Masked
from fedet.privacy.secagg import FLOWER_LEVELS, FLOWER_MODULUS, SecAgg
from fedet.wire import flower
from fedet.wire.npy import from_npy
from fedet.wire.protocol import Reply, Request

_MASKED = flower.secaggplus_constants.Key.MASKED_PARAMETERS


class StrongSum:
    """The sum of up to `clients` updates of `before`, and of their metrics.

    Attributes:
        terms: What the third step must tell each client.
        sums: After `mean`, the totals of the replies' sums, by their names as figures.
    """

    def __init__(self, before: Tensors, clients: int, largest: float, settings: SecAgg) -> None:
        self._before, self._step = before, largest / masks.levels(clients)
        self._total: Masked | None = None
        self._clients, self._weight = 0, 0.0
        self._offsets: Tensors = {}
        self.sums: Tensors = {}
        self._summed: set[str] = set()
        self.terms: dict[str, Any] = {
            masks.FORM_KEY: masks.FORM,
            masks.RANGE_KEY: float(largest),
            masks.LEVELS_KEY: masks.levels(clients),
        }

    def add(self, answer: Mapping[str, Any], reply: Reply, request: Request) -> None:
        names, size = answer.get(masks.FIGURES_KEY, []), masks.length(self._before)
        masked = Masked.from_bytes(answer[_MASKED], names, size)
        self._total = (self._total or masked.zeros()).plus(masked)
        self._clients, self._weight = self._clients + 1, self._weight + reply.weight
        self._summed |= {part.figure(name) for name, part in reply.sums.items()}
        for name, start in request.arrays.items() if self._before else ():
            # A strategy may send each client a model of its own.
            if start is not self._before[name] and not np.array_equal(start, self._before[name]):
                offset = reply.weight * np.subtract(start, self._before[name], dtype=float)
                self._offsets[name] = self._offsets.get(name, 0) + offset

    def add_mask(self, secret: bytes, *, negative: bool) -> None:
        assert self._total is not None
        self._total.add_mask(secret, negative=negative)

    def mean(self) -> tuple[Tensors, dict[str, float]]:
        """The weighted means of the updates and of the metrics, once no mask is left."""
        assert self._total is not None
        changes, figures = self._total.opened(self._before, self._clients, self._step)
        self.sums = {name: figures.pop(name) for name in self._summed & figures.keys()}
        arrays = {
            name: start + (changes[name] + self._offsets.get(name, 0)) / self._weight
            for name, start in self._before.items()
        }
        return arrays, {
            n: float(total / weight) for n, (weight, total) in figures.items() if weight
        }


class FlowerSum:
    """The same under Flower's masks, which have no room for metrics."""

    def __init__(self, before: Tensors, clients: int, largest: float, settings: SecAgg) -> None:
        self._names, self._range, self._clients = list(before), float(settings.max_value), 0
        shapes = [(1,), *(array.shape for array in before.values())]  # The first is the weight.
        self._sums = [np.zeros(shape, np.int64) for shape in shapes]
        self.terms: dict[str, Any] = {}
        self.sums: Tensors = {}

    def add(self, answer: Mapping[str, Any], reply: Reply, request: Request) -> None:
        parts = answer[_MASKED]
        if not isinstance(parts, list) or not all(isinstance(data, bytes) for data in parts):
            raise StateError("The masked update is not a list of arrays.")
        masked = list(map(from_npy, parts))
        if [(a.shape or (1,), a.dtype.kind) for a in masked] != [
            (s.shape, "i") for s in self._sums
        ]:
            raise StateError("The masked update does not have the shapes of the request.")
        for total, array in zip(self._sums, masked, strict=True):
            total += array  # Integers wrap at a multiple of the modulus.
        self._clients += 1

    def add_mask(self, secret: bytes, *, negative: bool) -> None:
        mask = flower.pseudo_rand_gen(secret, FLOWER_MODULUS, [total.shape for total in self._sums])
        for total, array in zip(self._sums, mask, strict=True):
            total += -array if negative else array

    def mean(self) -> tuple[Tensors, dict[str, float]]:
        weight, *sums = (total % FLOWER_MODULUS for total in self._sums)
        step, offset = 2 * self._range / FLOWER_LEVELS, self._clients * self._range
        means = ((total * step - offset) * (FLOWER_LEVELS / weight.item()) for total in sums)
        return dict(zip(self._names, means, strict=True)), {}
