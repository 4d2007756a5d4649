"""Random numbers that nobody can repeat or predict: AES-256's key stream, under the OS's key."""

import math
import os
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_CHUNK = 2**15
"""The values made at a time, so that the work stays in the cache."""
_ZEROS = memoryview(bytes(4 * _CHUNK))
_COARSE = 2**20
"""A word below this decides a value in the Gaussian's tail, where 32 bits are too few."""


def gaussian(shape: int | tuple[int, ...], deviation: float = 1.0) -> np.ndarray:
    """Gaussian noise in float32, with a mean of 0."""
    noise = np.zeros(shape, np.float32)
    Entropy().add_noise([noise], deviation)
    return noise


def uniform(count: int) -> np.ndarray:
    """Floats in [0, 1), each of 53 random bits. One is below ``p`` with chance ``p``."""
    return (np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(11)) * 2.0**-53


class Entropy:
    """One stream, with a fresh key from `os.urandom`."""

    def __init__(self) -> None:
        self._cipher = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()

    def sample(self, count: int, size: int) -> np.ndarray:
        """Those of ``count`` rows that are drawn, each by itself and with chance ``size / count``.

        The chance is rounded down to a multiple of 2^-64.
        """
        if size >= count:
            return np.arange(count)
        limit, step = np.uint64((size << 64) // count), _CHUNK // 2
        parts = (
            start + np.flatnonzero(self._words(min(step, count - start), np.uint64) < limit)
            for start in range(0, count, step)
        )
        return np.concatenate([*parts])

    def add_noise(self, arrays: Sequence[np.ndarray], deviation: float) -> None:
        """Add Gaussian noise to contiguous float32 arrays."""
        left, noise = sum(array.size for array in arrays), np.empty(0, np.float32)
        for array in arrays:
            rest = array.reshape(-1)
            assert np.may_share_memory(rest, array) or not array.size
            while rest.size:
                noise = noise if noise.size else self._gaussian(min(left, _CHUNK), deviation)
                count = min(rest.size, noise.size)
                rest[:count] += noise[:count]
                rest, noise, left = rest[count:], noise[count:], left - count

    def _gaussian(self, count: int, deviation: float) -> np.ndarray:
        """At least ``count`` values, by Box and Muller's method."""
        half = (count + 1) // 2
        words = self._words(2 * half, np.uint32)
        pairs = (words >> 1).view(np.int32).astype(np.float32).reshape(2, half)
        radius, angle = pairs
        tail = np.flatnonzero(words[:half] < _COARSE)
        radius[tail] += (self._words(tail.size, np.uint32) + 0.5) / 2**32
        radius *= 2.0**-31
        np.log(radius, out=radius)
        radius *= -2
        np.sqrt(radius, out=radius)
        radius *= deviation
        angle *= 2 * math.pi / 2**31
        cosine = np.cos(angle)
        np.sin(angle, out=angle)
        angle *= radius
        radius *= cosine
        return pairs.reshape(-1)

    def _words(self, count: int, dtype: type[np.unsignedinteger]) -> np.ndarray:
        return np.frombuffer(self._cipher.update(_ZEROS[: count * dtype().itemsize]), dtype)
