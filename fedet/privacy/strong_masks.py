"""SecAgg+ with masks that cannot be searched, in 4 bytes a value. docs/formats.md has the bytes.

Flower folds each secret to a 32-bit seed of the Mersenne Twister. Here the whole secret keys
ChaCha20. The keys, their shares and the four steps stay Flower's.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedet.aliases import Tensors
from fedet.errors import ConfigError, StateError
from fedet.wire import flower

# In a step's record. The first step offers the form, its reply accepts, and the third uses it.
FORM_KEY = "fedet-masks"
FORM = "chacha20.v1"
_RANGE_KEY = "fedet-range"
_LEVELS_KEY = "fedet-levels"

_WORD = np.dtype("<u4")
_CHUNK = 2**15
_ZEROS = memoryview(bytes(_CHUNK * _WORD.itemsize))


def levels(clients: int) -> int:
    """The most steps from zero at which the sum of `clients` values fits in a signed word."""
    return (2**31 - 1) // clients - 1


def masked(
    before: Tensors,
    after: Tensors,
    count: int,
    step: Mapping[str, Any],
    state: Mapping[str, Any],
) -> bytes:
    """`count`, and `count` times each value's change, under all of a client's masks.

    Args:
        step: The record of the third step.
        state: What Flower's mod keeps on the client.
    """
    words = _quantised(before, after, count, step[_RANGE_KEY], step[_LEVELS_KEY])
    # Flower stores a dict as two lists, and each client has two public keys.
    public = dict(zip(state["public_keys_dict:K"], state["public_keys_dict:V"][::2], strict=True))
    neighbours = {node: public[node] for node in step[flower.secaggplus_constants.Key.SOURCE_LIST]}
    _add_mask(words, state["rd_seed"], negative=False)
    _add_pairwise_masks(words, state["nid"], state["sk1"], neighbours)
    return words.tobytes()


class StrongSum:
    """The server's sum of masked updates of `before`, which holds one update's memory.

    Args:
        clients: How many may add to it.
        largest: The bound on a client's count times a value's change.

    Attributes:
        terms: What the third step must tell each client.
    """

    def __init__(self, before: Tensors, clients: int, largest: float) -> None:
        self._before, self._step = before, largest / levels(clients)
        self._words = np.zeros(_length(before), _WORD)
        self._count = 0
        self._offsets: Tensors = {}
        self.terms = {FORM_KEY: FORM, _RANGE_KEY: float(largest), _LEVELS_KEY: levels(clients)}

    def add(self, parts: object, count: int, start: Tensors) -> None:
        """Add a client's masked update. `start` is the model that this client was sent."""
        data = parts[0] if isinstance(parts, list) and len(parts) == 1 else None
        if not isinstance(data, bytes) or len(data) != self._words.nbytes:
            raise StateError("The masked update does not have the size of the request.")
        self._words += np.frombuffer(data, _WORD)
        self._count += count
        for name, usual in self._before.items():
            if not np.array_equal(start[name], usual):
                offset = count * np.subtract(start[name], usual, dtype=float)
                self._offsets[name] = self._offsets.get(name, 0) + offset

    def remove_private_mask(self, seed: bytes) -> None:
        _add_mask(self._words, seed, negative=True)

    def cancel_pairwise_masks(self, node: int, key: bytes, neighbours: Mapping[int, bytes]) -> None:
        """Add the masks that `node`, which dropped out, shares with those in the sum."""
        _add_pairwise_masks(self._words, node, key, neighbours)

    def mean(self) -> list[np.ndarray]:
        """The weighted mean of the updates, once no mask is left."""
        if self._words[0] != self._count % 2**32:
            raise ValueError("the masks do not cancel")
        means, sums = [], _split(self._words.view("<i4"), self._before.values())
        for (name, start), total in zip(self._before.items(), sums, strict=True):
            change = total.reshape(start.shape or 1) * self._step + self._offsets.get(name, 0)
            means.append(start + change / self._count)
        return means


def _quantised(before: Tensors, after: Tensors, count: int, largest: float, top: int) -> np.ndarray:
    """The rounding goes up or down by chance, so that a change below one step is not lost."""
    if not (largest > 0 and 0 < top <= levels(2)):
        raise ConfigError(f"SecAgg+ cannot work with a range of {largest} in {top} levels.")
    words, chance = np.empty(_length(before), _WORD), np.random.default_rng()
    words[0] = count % 2**32
    for name, place in zip(before, _split(words.view("<i4"), before.values()), strict=True):
        start, end = before[name].reshape(-1), after[name].reshape(-1)
        for part in (slice(at, at + _CHUNK) for at in range(0, place.size, _CHUNK)):
            change = count * np.subtract(end[part], start[part], dtype=float)
            if not np.abs(change).max() <= largest:
                raise ConfigError(
                    f"SecAgg+ would clip this update: {count} examples times its largest change "
                    f"is above {largest:g}. Raise max_value or max_examples of fedet.SecAgg."
                )
            place[part] = np.floor(change / largest * top + chance.random(change.size))
    return words


def _add_pairwise_masks(
    words: np.ndarray, node: int, private_key: bytes, neighbours: Mapping[int, bytes]
) -> None:
    keys = flower.asymmetric
    own = keys.bytes_to_private_key(private_key)
    for other, public_key in neighbours.items():
        secret = flower.generate_shared_key(own, keys.bytes_to_public_key(public_key))
        _add_mask(words, secret, negative=node < other)


def _add_mask(words: np.ndarray, secret: bytes, *, negative: bool) -> None:
    """Each secret is new in each round and makes one mask, so the nonce can be zero."""
    key = HKDF(hashes.SHA256(), 32, salt=None, info=f"{FORM_KEY} {FORM}".encode()).derive(secret)
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
    combine = np.subtract if negative else np.add
    for start in range(0, words.size, _CHUNK):
        part = words[start : start + _CHUNK]
        combine(part, np.frombuffer(stream.update(_ZEROS[: part.nbytes]), _WORD), out=part)


def _length(tensors: Tensors) -> int:
    return 1 + sum(array.size for array in tensors.values())


def _split(words: np.ndarray, arrays: Iterable[np.ndarray]) -> Sequence[np.ndarray]:
    """A view for each array, of the words after the first."""
    return np.split(words[1:], np.cumsum([array.size for array in arrays])[:-1])
