"""Arrays that the server adds up exactly: a pooled metric's counts, and an algorithm's sums."""

import math
import zlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from fedet.errors import StateError

_MOST_VALUES = 2**25


class Packed(BaseModel):
    """An array, compressed since most of a histogram is zeros. Under masks it has no `data`."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", frozen=True)

    dtype: Literal["<u4", "<f4", "<f8"]
    shape: tuple[Annotated[int, Field(ge=0)], ...]
    data: bytes = b""

    @staticmethod
    def of(values: Any, dtype: Any = None) -> "Packed":
        dtype = dtype or ("<u4" if getattr(values, "dtype", None) == np.uint32 else "<f8")
        if not np.isfinite(array := np.asarray(values, dtype)).all():
            raise StateError("A sum is not finite.", code="non-finite")
        return Packed(dtype=dtype, shape=array.shape, data=zlib.compress(array.tobytes(), 1))

    def array(self) -> np.ndarray:
        try:
            if (size := math.prod(self.shape)) > _MOST_VALUES:
                raise ValueError(f"the limit is {_MOST_VALUES:,} values")
            data = zlib.decompressobj().decompress(self.data, 8 * size + 1)
            array = np.frombuffer(data, self.dtype).reshape(self.shape)
            if not np.isfinite(array).all():
                raise ValueError("it is not finite")
        except (ValueError, zlib.error) as error:
            raise StateError(f"An array of sums cannot be read: {error}.", code="update") from None
        return array


class Counting(BaseModel, frozen=True):
    """A pooled metric, as a request names it.

    Attributes:
        kind: Its name in `fedet.metrics`. With none, the client must have the metric itself.
        output: As `metric_on` takes it.
        edges: Those of each class's bins, if the usual ones were too coarse.
    """

    kind: str = ""
    output: str | int | tuple[str | int, ...] | None = None
    edges: Packed | None = None


class Sum(BaseModel, frozen=True):
    """One client's part of a sum. A pooled metric's says how it was `counted`."""

    values: Packed
    counted: Counting = Counting()

    def figure(self, name: str) -> str:
        """Its name among the figures of a masked reply."""
        return f"{self.values.dtype} {name}"

    def holding(self, values: np.ndarray | None) -> "Sum":
        """The same with other values, or with none."""
        data = b"" if values is None else Packed.of(values, self.values.dtype).data
        return self.model_copy(update={"values": self.values.model_copy(update={"data": data})})


def total(parts: Iterable[Sum]) -> np.ndarray:
    """The sum of parts of one shape. Under masks one of them holds it all."""
    packed = [part.values for part in parts]
    if len({each.shape for each in packed}) != 1:
        raise StateError("The clients' sums differ in shape." if packed else "No client counted.")
    if not (known := [each for each in packed if each.data]):
        raise StateError("Under SecAgg+ a sum needs every client's part.")
    return np.asarray(sum(each.array().astype(float) for each in known))
