"""Convolutions in fewer multiplications, by Winograd's minimal filtering down the rows.

For each of a few points, a mixture of the image's rows is convolved with a mixture of the kernel's.
Some rows of the result are mixtures of those convolutions. See Lavin and Gray, "Fast Algorithms for
Convolutional Neural Networks" (2016). On one axis alone, it rounds about as the plain sum does.

The forward pass decides signs and ties, so it only adds, subtracts and halves, for two rows at a
time. A window of zeros then still gives zero, and an even region gives equal results. The gradients
are linear in what they are given, so they take more rows at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from fedet.compiler.ir.sizes import Shape, largest
from fedet.compiler.ir.value import Value
from fedet.compiler.ops import patches
from fedet.compiler.ops.indexing import table, take
from fedet.compiler.ops.layout import Layout
from fedet.compiler.ops.masks import is_finite_float32
from fedet.compiler.ops.matmul import matmul, product_of
from fedet.compiler.ops.shapes import concat, narrow, pad
from fedet.compiler.ops.windows import per_axis, sliding

_POINTS = 0, 1, -1, 0.5, -2
"""The last point is always infinity."""
_CHANNELS = 16
"""With fewer on either side, mixing the rows takes longer than the multiplications it saves."""
_ROW, _IMAGE = 32, 512
"""The fewest windows, over the batch, in a row and in all. Mixing the kernel must pay too."""
_SHARE = 0.8
"""The largest share of the plain sum's multiplications that is worth it."""
_STEPS = 4
"""The most steps that one matrix mixes. Most of its entries are zero."""


class _Scheme(NamedTuple):
    """``result @ ((kernel @ taps) * (image @ rows))`` is one step of windows over ``rows``."""

    result: np.ndarray
    kernel: np.ndarray
    image: np.ndarray


def _toom_cook(windows: int, taps: int) -> _Scheme:
    points = np.array(_POINTS[: windows + taps - 2], float)

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [np.delete(points, i) for i in range(len(points))]
    image = [*(np.append(polyfromroots(roots), 0) for roots in others), polyfromroots(points)]
    scales = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return _Scheme(powers(windows).T, powers(taps) / np.array(scales)[:, None], np.array(image))


def _in_parts(windows: int, taps: int, most: int) -> _Scheme:
    """The sum of a scheme for each run of up to ``most`` taps."""
    parts = []
    for run in np.array_split(np.arange(taps), math.ceil(taps / most)):
        result, kernel, image = _toom_cook(windows, len(run))
        sides = (0, 0), (run[0], taps - 1 - run[-1])
        parts.append((result.T, np.pad(kernel, sides), np.pad(image, sides)))
    result, kernel, image = map(np.vstack, zip(*parts, strict=True))
    return _Scheme(result.T, kernel, image)


@dataclass(frozen=True)
class Filtering:
    """A convolution of stride 1, on planes. A row is all of an image but its first axis.

    Attributes:
        image: The rows that it reads, and the positions in each.
        height: The rows that it makes.
        padding: The rows of zeros above the image.
        across: The table of the windows within one row.
    """

    layout: Layout
    scheme: _Scheme
    image: tuple[int, int]
    height: int
    padding: int
    across: np.ndarray

    def correlate(self, image: Value, weight: Value) -> Value:
        """The convolution, if the scheme mixes rows by signs alone."""
        kernels, (height, pitch), width = self._kernels(weight), self.image, self.across.shape[1]
        zero, padded, bands = image.shape[1], pad(image, 1, 0, 1), []
        for starts in self._bands(image, self.height):
            rows = []
            for offset in range(self.scheme.image.shape[1]):
                row = (starts + offset - self.padding)[:, None]
                inside = (row >= 0) & (row < height)
                positions = np.where(inside, row * pitch + np.arange(pitch), zero)
                rows.append(take(padded, 1, np.append(positions, zero)))
            mixtures = [_signed_sum(signs, rows) for signs in self.scheme.image]
            products = [
                concat(
                    [self._times(kernel, *tile) for tile in self._tiles(mixture, 0, len(starts))], 1
                )
                for kernel, mixture in zip(kernels, mixtures, strict=True)
            ]
            results = [_signed_sum(signs, products) for signs in self.scheme.result]
            if len(starts) > 1:
                outputs, count, batch = results[0].shape
                steps = [each.reshape(outputs, len(starts), width, batch) for each in results]
                results = [concat(steps, 2).reshape(outputs, len(results) * count, batch)]
            left = (self.height - int(starts[0])) * width
            for each in results:
                bands += [narrow(each, 1, 0, min(left, each.shape[1]))] if left > 0 else []
                left -= each.shape[1]
        return concat(bands, 1)

    def gradients(self, grad: Value, x: Value, weight: Value) -> tuple[Value, Value]:
        """Those of the input and of the weight, which share the patches of ``grad``."""
        (outputs, _, taps, *_), width = weight.shape, self.across.shape[1]
        kernels, bands = self._kernels(weight.transpose(0, 1)), []
        sums: list[Any] = [0] * len(kernels)
        for starts in self._bands(grad, _STEPS):
            mixtures, after = self._mixtures(grad, starts)
            own = narrow(x, 1, int(starts[0]) * width, len(after) * width, shared=False)
            own, products = self._mixed(after.T, own), []
            for point, kernel in enumerate(kernels):
                for run, tile in self._tiles(mixtures, point, len(starts)):
                    columns = take(own, 1, run + point * len(starts) * width)
                    columns = self.layout.merged(columns, 1)
                    products.append(self._times(kernel, run, tile))
                    sums[point] += matmul(tile, columns.transpose(), any_layout=True)
            bands.append(self._mixed(after, concat(products, 1)))
        order = sums[0].order
        by_point = concat(
            [Value.of(each.dense(order)).reshape(1, math.prod(each.shape)) for each in sums], 0
        )
        by_tap = product_of(table(x.graph, self.scheme.kernel.T), by_point)
        by_tap = Value.of(
            by_tap.reshape(taps, *sums[0].node.shape).node, [0, *(i + 1 for i in order)]
        )
        by_tap = self.layout.split(by_tap, 1, outputs, len(self.across))
        return concat(bands, 1), by_tap.permute(1, 3, 0, 2).reshape(*weight.shape)

    def _kernels(self, weight: Value) -> list[Value]:
        """For each point, an (outputs, inputs x taps across) matrix."""
        outputs, inputs, taps = weight.shape[:3]
        shape = outputs, inputs * len(self.across)
        by_tap = weight.reshape(outputs, inputs, taps, len(self.across)).permute(2, 0, 1, 3)
        by_tap = by_tap.transpose() if self.layout.channels_last else by_tap
        by_tap = Value.of(by_tap.dense()).reshape(taps, math.prod(shape))
        by_point = product_of(table(weight.graph, self.scheme.kernel), by_tap)
        return [narrow(by_point, 0, i, 1).reshape(*shape) for i in range(by_point.shape[0])]

    def _bands(self, image: Value, most: int) -> list[np.ndarray]:
        """The first row of each step, in runs of up to ``most`` that fill a tile of patches."""
        (channels, _, batch), (taps, width) = image.shape, self.across.shape
        fit = patches.most_windows(self.layout, channels, taps, largest(batch)) // width
        starts = np.arange(0, self.height, len(self.scheme.result))
        return np.array_split(starts, math.ceil(len(starts) / min(max(fit, 1), most)))

    def _mixtures(self, image: Value, starts: np.ndarray) -> tuple[Value, np.ndarray]:
        """A band's rows for each point and step, and the matrix from their products to results."""
        (windows, points), span = self.scheme.result.shape, self.scheme.image.shape[1]
        (height, pitch), first, steps = self.image, int(starts[0]), len(starts)
        before = np.zeros((points * steps + 1, span + windows * (steps - 1)))
        after = np.zeros((windows * steps, points * steps))
        for i, at in enumerate(starts - first):
            before[i:-1:steps, at : at + span] = self.scheme.image
            after[at : at + windows, i::steps] = self.scheme.result
        top = first - self.padding
        low, high = max(top, 0), min(top + before.shape[1], height)
        rows = narrow(image, 1, low * pitch, (high - low) * pitch, shared=False)
        return self._mixed(before[:, low - top : high - top], rows), after[: self.height - first]

    def _tiles(self, rows: Value, point: int, steps: int) -> Iterator[tuple[np.ndarray, Value]]:
        """The patches of one point's ``steps`` rows. The last position of ``rows`` holds zeros."""
        across, offsets = self.across[:, None], (point * steps + np.arange(steps)) * self.image[1]
        positions = np.where(across < 0, rows.shape[1] - 1, across + offsets[:, None])
        for run, tile in patches.tiles(self.layout, rows, positions.reshape(len(across), -1), 1):
            yield run, self.layout.merged(self.layout.merged(tile.reshape(*tile.shape[1:]), 2), 0)

    def _times(self, kernel: Value, run: np.ndarray, tile: Value) -> Value:
        result = self.layout.product(kernel.with_rank(3), tile.with_rank(3))
        return self.layout.split(
            result.reshape(*result.shape[1:]), 1, len(run), tile.shape[1] // len(run)
        )

    def _mixed(self, matrix: np.ndarray, planes: Value) -> Value:
        """The planes whose rows are ``matrix`` times those of ``planes``."""
        order, (after, before) = (2, 1, 0) if self.layout.channels_last else (0, 1, 2), matrix.shape
        stored = Value.of(planes.dense(order))
        outer, positions, inner = stored.shape
        stack = table(planes.graph, matrix).expand(outer, after, before)
        rows = product_of(stack, stored.reshape(outer, before, positions // before * inner))
        return rows.reshape(outer, after * positions // before, inner).permute(*order)


def _signed_sum(signs: np.ndarray, terms: Sequence[Value]) -> Value:
    first, *others = (terms[i] for i in np.flatnonzero(signs > 0).tolist())
    result = sum(others, first)
    for i in np.flatnonzero(signs < 0).tolist():
        result -= terms[i]
    return result


def for_output(
    layout: Layout, x: Value, y: Shape, weight: Value, *options: Any
) -> Filtering | None:
    """The faster form of ``convolution`` with these arguments, if there is one."""
    if not _suits(x, weight, *options):
        return None
    padding, dilation = (per_axis(option, x.ndim - 2) for option in options[1:3])
    across = sliding(x.shape[3:], y[3:], weight.shape[3:], 1, padding[1:], dilation[1:])
    return _if_faster(layout, _in_parts(2, weight.shape[2], 3), x.shape, y, padding[0], across)


def for_gradients(
    layout: Layout, grad: Value, x: Value, weight: Value, *options: Any
) -> Filtering | None:
    """The same for its gradients. That of the input slides the reversed kernel over ``grad``."""
    if not (_suits(x, weight, *options) and is_finite_float32(grad)):
        return None
    padding, dilation = (per_axis(option, x.ndim - 2) for option in options[1:3])
    rest = [d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding, strict=True)]
    across = sliding(grad.shape[3:], x.shape[3:], weight.shape[3:], 1, rest[1:], dilation[1:])
    taps = weight.shape[2]
    most = math.ceil(taps / math.ceil(taps / len(_POINTS)))
    scheme = _in_parts(len(_POINTS) + 2 - most, taps, most)
    scheme = scheme._replace(kernel=scheme.kernel[:, ::-1])
    return _if_faster(layout, scheme, grad.shape, x.shape, rest[0], across[::-1])


def _suits(x: Value, weight: Value, *options: Any) -> bool:
    """An infinity would spread to the rows that are mixed with its own."""
    stride, padding, dilation = (per_axis(option, x.ndim - 2) for option in options[:3])
    is_plain = not options[3] and options[5] == 1 and {*stride, dilation[0]} == {1}
    is_large = x.ndim > 3 and min(weight.shape[:2]) >= _CHANNELS
    is_finite = is_finite_float32(x) and is_finite_float32(weight)
    return is_plain and is_large and is_finite and weight.shape[2] > max(padding[0], 1)


def _if_faster(
    layout: Layout, scheme: _Scheme, image: Shape, result: Shape, padding: int, across: np.ndarray
) -> Filtering | None:
    (windows, points), taps = scheme.result.shape, scheme.kernel.shape[1]
    height, row = result[2], across.shape[1] * largest(result[0])
    saves = math.ceil(height / windows) * points <= _SHARE * height * taps
    uses_all_taps = (across >= 0).any(axis=1).all()  # The plain sum leaves out the others.
    if not (saves and uses_all_taps and row >= _ROW and row * height >= _IMAGE):
        return None
    return Filtering(layout, scheme, (image[2], math.prod(image[3:])), height, padding, across)
