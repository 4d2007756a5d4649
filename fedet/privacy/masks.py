"""SecAgg+'s masks, in a form that cannot be searched. docs/formats.md has the bytes.

Flower folds each secret to a 32-bit seed of the Mersenne Twister. Here the whole secret keys
ChaCha20. The keys, their shares and the four steps stay Flower's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedet.aliases import Tensors
from fedet.errors import ConfigError, StateError

# In a step's record. The first step offers the form, its reply accepts, and the third uses it.
FORM_KEY, FORM = "fedet-masks", "chacha20.v2"
RANGE_KEY, LEVELS_KEY, FIGURES_KEY = "fedet-range", "fedet-levels", "fedet-figures"

_WORD = np.dtype("<u4")
_CHUNK = 2**15
_ZEROS = memoryview(bytes(_CHUNK * _WORD.itemsize))
# A figure has no range that the server could know, so it takes 32 bytes, in steps of this size.
_FIGURE_BYTES, _FIGURE_STEP, LARGEST_FIGURE = 32, 2.0**-112, 2.0**120
# Figures whose name begins so are counts, and take a word each.
COUNTS = "<u4"
_HALF = 1 << (8 * _FIGURE_BYTES - 1)


def levels(clients: int) -> int:
    """The most steps from zero at which the sum of `clients` values fits in a signed word."""
    return (2**31 - 1) // clients - 1


@dataclass
class Masked:
    """One client's masked reply, or the sum of several.

    Attributes:
        words: The number of clients, and then their weight times each value's change.
        figures: Sums such as the loss, by name. Each name's are one whole number, with its length.
    """

    words: np.ndarray
    figures: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        before: Tensors,
        after: Tensors,
        weight: float,
        figures: Tensors,
        *,
        largest: float,
        top: int,
    ) -> "Masked":
        """A reply that has no mask yet, with changes of up to `largest` in `top` steps.

        The rounding goes up or down by chance, so that a change below one step is not lost.
        """
        if not (largest > 0 and 0 < top <= levels(2)):
            raise ConfigError(f"SecAgg+ cannot work with a range of {largest} in {top} levels.")
        words, chance = np.ones(length(before), _WORD), np.random.default_rng()
        for name, place in zip(before, _split(words, before.values()), strict=False):
            start, end = before[name].reshape(-1), after[name].reshape(-1)
            for part in (slice(at, at + _CHUNK) for at in range(0, place.size, _CHUNK)):
                change = weight * np.subtract(end[part], start[part], dtype=float)
                if not np.abs(change).max() <= largest:
                    raise ConfigError(
                        f"SecAgg+ would clip this update: its weight of {weight:g} times its "
                        f"largest change is above {largest:g}. Raise max_value or max_examples of "
                        "fedet.SecAgg.",
                        code="range",
                    )
                place[part] = np.floor(change / largest * top + chance.random(change.size))
        return cls(words, {name: _as_number(name, values) for name, values in figures.items()})

    @classmethod
    def from_bytes(cls, parts: object, names: object, size: int) -> "Masked":
        """Read what `to_bytes` gave, if it has `size` words."""
        if not (
            isinstance(parts, list)
            and isinstance(names, list)
            and len(parts) == len(names) + 1
            and all(isinstance(part, bytes) for part in parts)
            and len(parts[0]) == size * _WORD.itemsize
        ):
            raise StateError("The masked update does not have the size of the request.")
        figures = zip(map(str, names), parts[1:], strict=True)
        return cls(
            np.frombuffer(parts[0], _WORD),
            {name: (int.from_bytes(data, "little"), len(data)) for name, data in figures},
        )

    def to_bytes(self) -> list[bytes]:
        """The words, and then each name's figures."""
        return [self.words.tobytes(), *(_as_bytes(*each) for each in self.figures.values())]

    def zeros(self) -> "Masked":
        return Masked(
            np.zeros_like(self.words), {n: (0, size) for n, (_, size) in self.figures.items()}
        )

    def plus(self, other: "Masked") -> "Masked":
        """The sum. Only the figures that both have are in it, as no other's masks would cancel."""
        figures = {
            name: (number + other.figures[name][0], size)
            for name, (number, size) in self.figures.items()
            if other.figures.get(name, (0, None))[1] == size
        }
        return Masked(self.words + other.words, figures)

    def add_mask(self, secret: bytes, *, negative: bool) -> None:
        """Each secret is new in each round, and makes one mask for the words and for each name."""
        stream, combine = _stream(secret, ""), np.subtract if negative else np.add
        for start in range(0, self.words.size, _CHUNK):
            part = self.words[start : start + _CHUNK]
            combine(part, np.frombuffer(stream.update(_ZEROS[: part.nbytes]), _WORD), out=part)
        for name, (number, size) in self.figures.items():
            mask = int.from_bytes(_stream(secret, f" {name}").update(bytes(size)), "little")
            self.figures[name] = number - mask if negative else number + mask, size

    def opened(self, before: Tensors, clients: int, step: float) -> tuple[Tensors, Tensors]:
        """The sums of the weighted changes and of the figures, once no mask is left."""
        if self.words[0] != clients:
            raise ValueError("the masks do not cancel")
        sums = zip(before.items(), _split(self.words, before.values()), strict=False)
        changes = {name: total.reshape(start.shape or 1) * step for (name, start), total in sums}
        return changes, {name: _as_values(name, *each) for name, each in self.figures.items()}


def length(tensors: Tensors) -> int:
    """The words of a masked update of `tensors`."""
    return 1 + sum(array.size for array in tensors.values())


def _split(words: np.ndarray, arrays: Iterable[np.ndarray]) -> Sequence[np.ndarray]:
    """A signed view for each array, of the words after the first."""
    return np.split(words.view("<i4")[1:], np.cumsum([array.size for array in arrays], dtype=int))


def _stream(secret: bytes, label: str) -> CipherContext:
    """No key is used twice, so the nonce can be zero."""
    info = f"{FORM_KEY} {FORM}{label}".encode()
    key = HKDF(hashes.SHA256(), 32, salt=None, info=info).derive(secret)
    return Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()


def _as_number(name: str, values: np.ndarray) -> tuple[int, int]:
    """Values as the signed digits of one number, so that numbers add as their values do."""
    if name.startswith(COUNTS):
        return int.from_bytes(data := values.astype(_WORD).tobytes(), "little"), len(data)
    if not np.abs(values).max(initial=0) < LARGEST_FIGURE:
        raise ConfigError(f"SecAgg+ cannot add up numbers above {LARGEST_FIGURE:g}.", code="range")
    digits = [round(value / _FIGURE_STEP) for value in values.ravel().tolist()]
    data = b"".join((d + _HALF).to_bytes(_FIGURE_BYTES, "little") for d in digits)
    return int.from_bytes(data, "little") - _halves(len(data)), len(data)


def _as_values(name: str, number: int, size: int) -> np.ndarray:
    if name.startswith(COUNTS):
        return np.frombuffer(_as_bytes(number, size), _WORD)
    data = _as_bytes(number + _halves(size), size)
    digits = (data[at : at + _FIGURE_BYTES] for at in range(0, size, _FIGURE_BYTES))
    return np.array([(int.from_bytes(d, "little") - _HALF) * _FIGURE_STEP for d in digits])


def _as_bytes(number: int, size: int) -> bytes:
    return (number & ((1 << 8 * size) - 1)).to_bytes(size, "little")


def _halves(size: int) -> int:
    """The number with `_HALF` for each digit. Adding it makes signed digits unsigned."""
    return int.from_bytes(
        _HALF.to_bytes(_FIGURE_BYTES, "little") * (size // _FIGURE_BYTES), "little"
    )
