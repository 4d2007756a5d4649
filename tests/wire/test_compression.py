import tracemalloc
import zlib

import numpy as np
import pytest

from fedet import ConfigError, StateError
from fedet.wire.compression import Compression, decode

RNG = np.random.default_rng(0)
SHAPES = {"weight": (200, 100), "tiny": (300,), "mean": (5,), "frozen": (7,), "none": (0,)}
BEFORE = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
STEPS = {"weight": 1.0, "tiny": 1e-3, "mean": 100.0, "frozen": 0.0, "none": 1.0}
AFTER = {
    name: array + (STEPS[name] * RNG.normal(size=array.shape)).astype(np.float32)
    for name, array in BEFORE.items()
}
LOSSY = {"weight", "tiny", "none"}


def encode(spec, after=AFTER, residual=None):
    arrays, residual = Compression.parse(spec).encode(BEFORE, after, LOSSY, residual or {})
    return arrays, residual


@pytest.mark.parametrize(("spec", "ratio"), [("int8", 3.8), ("topk", 20)])
def test_size(spec, ratio):
    record, _ = encode(spec)
    assert sum(array.nbytes for array in AFTER.values()) / len(record["fedet-delta"].data) > ratio


def test_int8_is_within_half_a_step_of_each_tensor_and_buffers_are_exact():
    decoded = decode(BEFORE, encode("int8")[0])
    for name in ("weight", "tiny"):
        half_step = np.abs(AFTER[name] - BEFORE[name]).max() / 254
        np.testing.assert_allclose(decoded[name], AFTER[name], rtol=2e-7, atol=half_step)
    for name in ("mean", "frozen"):
        np.testing.assert_array_equal(decoded[name], AFTER[name])


def test_topk_sends_the_largest_and_owes_the_rest():
    record, residual = encode("topk:0.25")
    delta = AFTER["weight"] - BEFORE["weight"]
    sent = decode(BEFORE, record)["weight"] - BEFORE["weight"]
    assert np.count_nonzero(sent) == 0.25 * 20_300
    assert np.abs(delta[sent != 0]).min() >= np.abs(delta[sent == 0]).max()
    for _ in range(12):
        record, residual = encode("topk:0.25", BEFORE, residual)
        sent += decode(BEFORE, record)["weight"] - BEFORE["weight"]
    np.testing.assert_allclose(sent, delta, atol=1e-4)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-5],
        lambda data: data + b"x",
        lambda data: b"junk",
        lambda data: zlib.compress(zlib.decompress(data)[:-1]),
        lambda data: zlib.compress(zlib.decompress(data) + b"x"),
        lambda data: zlib.compress(bytes(20_000_000)),
    ],
)
def test_a_payload_of_the_wrong_size_is_refused_in_little_memory(damage):
    record, _ = encode("topk")
    record = {name: array._replace(data=damage(array.data)) for name, array in record.items()}
    tracemalloc.start()
    try:
        with pytest.raises(StateError, match="does not fit"):
            decode(BEFORE, record)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_newer_format_is_refused():
    record, _ = encode("int8")
    record = {name: array._replace(stype="fedet.delta.v2") for name, array in record.items()}
    with pytest.raises(StateError, match="Upgrade"):
        decode(BEFORE, record)


@pytest.mark.parametrize("spec", ["zip", "topk:0", "topk:2", "topk:x", "int8:1", True])
def test_a_bad_spec_is_refused(spec):
    with pytest.raises(ConfigError, match="Use 'int8'"):
        Compression.parse(spec)
