"""Updates as 8-bit deltas, dense or top-k. docs/formats.md gives the bytes.

Top-k with error feedback follows Stich et al., "Sparsified SGD with Memory" (2018): what a
client leaves out of one update, it adds to the next.
"""

import itertools
import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import ConfigError, StateError
from fedet.wire.protocol import DELTA, UPLOAD_PREFIX, Encoded
from fedet.wire.tensors import as_float

_FORMAT = "fedet.delta.v1"
_BLOCK = 256
_DEFAULT_FRACTION = 0.08


@dataclass(frozen=True)
class Compression:
    """Sends the largest `fraction` of an update's trainable values, 8 bits each."""

    fraction: float

    @classmethod
    def parse(cls, spec: object) -> "Compression":
        """Read "int8", "topk" or "topk:FRACTION"."""
        kind, _, argument = str(spec).partition(":")
        if str(spec) == "int8":
            return cls(1.0)
        try:
            fraction = float(argument or _DEFAULT_FRACTION)
        except ValueError:
            fraction = math.nan
        if kind != "topk" or not 0 < fraction <= 1:
            raise ConfigError(
                f"compression is {spec!r:.80}. Use 'int8', 'topk', or 'topk:0.01' with a fraction "
                "above 0 and at most 1."
            )
        return cls(fraction)

    def encode(
        self, before: Tensors, after: Tensors, lossy: Collection[str], residual: Tensors
    ) -> tuple[dict[str, Encoded], Tensors]:
        """The arrays to send, and the residual to pass in next time.

        Tensors that changed but are not in `lossy` go exactly: a running mean is a measurement,
        so an error carried over to the next round would count twice.
        """
        exact = {
            name: name not in lossy and not np.array_equal(as_float(before[name]), after[name])
            for name in before
        }
        deltas = {
            name: (after[name] - as_float(before[name])).ravel() + residual.get(name, 0)
            for name in before
            if name in lossy
        }
        masks = self._select(deltas)
        parts = [bytes(exact.values())]
        for name, array in before.items():
            if exact[name]:
                parts.append(after[name].astype("<f4").tobytes())
                continue
            mask = masks.get(name, np.zeros(array.size, bool))
            parts.append(np.packbits(mask).tobytes())
            if name in deltas:
                scales, codes = _quantize(deltas[name][mask])
                parts += [scales.tobytes(), codes.tobytes()]
                deltas[name][mask] -= _dequantize(scales, codes)
        # The codes hardly repeat, so looking further back than one byte only takes time.
        deflater = zlib.compressobj(strategy=zlib.Z_RLE)
        data = b"".join([*map(deflater.compress, parts), deflater.flush()])
        arrays = {DELTA: Encoded("uint8", (len(data),), _FORMAT, data)}
        return arrays, deltas if self.fraction < 1 else {}

    def _select(self, deltas: Tensors) -> Tensors:
        """The largest values of the model, and apart from it of each of an algorithm's uploads."""
        if self.fraction == 1:
            return {name: np.ones(delta.size, bool) for name, delta in deltas.items()}
        masks: Tensors = {}
        for _, group in itertools.groupby(deltas, _upload_of):
            parts = {name: deltas[name] for name in group}
            sizes = np.abs(np.concatenate(list(parts.values())))
            mask = np.zeros(sizes.size, bool)
            if keep := math.ceil(self.fraction * sizes.size):
                mask[np.argpartition(sizes, -keep)[-keep:]] = True
            ends = np.cumsum([delta.size for delta in parts.values()])
            masks.update(zip(parts, np.split(mask, ends[:-1]), strict=True))
        return masks


def decode(before: Tensors, update: Mapping[str, Any]) -> Tensors:
    """The tensors that a compressed update of `before` stands for.

    Every size comes from `before`, so a sender cannot make this allocate more than the model.
    """
    array = update[DELTA]
    if (stype := getattr(array, "stype", None)) != _FORMAT:
        raise StateError(
            f"The update is compressed as {stype!r:.40}, and this fedet reads {_FORMAT!r}. "
            "Upgrade fedet on the server."
        )
    largest = sum(4 * tensor.size + 8 for tensor in before.values())
    inflater = zlib.decompressobj()
    offset = 0

    def take(dtype: str, count: int) -> np.ndarray:
        nonlocal offset
        values = np.frombuffer(data, dtype, count, offset)
        offset += values.nbytes
        return values

    try:
        data = inflater.decompress(array.data, largest)
        after = {}
        for (name, tensor), exact in zip(before.items(), take("u1", len(before)), strict=True):
            if exact:
                after[name] = take("<f4", tensor.size).reshape(tensor.shape)
                continue
            bits = take("u1", math.ceil(tensor.size / 8))
            mask = np.unpackbits(bits, count=tensor.size).view(bool)
            count = int(mask.sum())
            values = as_float(tensor).flatten()
            with np.errstate(over="ignore", invalid="ignore"):
                scales = take("<f4", math.ceil(count / _BLOCK))
                values[mask] += _dequantize(scales, take("i1", count))
            after[name] = values.reshape(tensor.shape)
        if offset != len(data) or not inflater.eof or inflater.unused_data:
            raise ValueError("its length is wrong")
    except (zlib.error, ValueError) as error:
        raise StateError(f"The compressed update does not fit the model: {error}.") from error
    return after


def _upload_of(name: str) -> str | None:
    """The key of `client.send` that an array of a reply belongs to. None for one of the model."""
    return name.split("/")[1] if name.startswith(UPLOAD_PREFIX) else None


def _quantize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    blocks = np.pad(values, (0, -values.size % _BLOCK)).reshape(-1, _BLOCK)
    scales = (np.abs(blocks).max(axis=1) / 127).astype("<f4")
    codes = np.rint(blocks / np.where(scales > 0, scales, 1)[:, None]).clip(-127, 127)
    return scales, codes.astype(np.int8).ravel()[: values.size]


def _dequantize(scales: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return np.repeat(scales, _BLOCK)[: codes.size] * codes
