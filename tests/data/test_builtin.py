import gzip
import hashlib

import numpy as np
import pytest

from fedet import DataError
from fedet.data import builtin, digits, fashion_mnist


def test_digits():
    (x, y), (test_x, test_y) = digits()
    assert (x.shape, test_x.shape) == ((1437, 1, 8, 8), (360, 1, 8, 8))
    assert (x.dtype, x.min(), x.max()) == (np.float32, 0, 1)
    assert set(y) == set(test_y) == set(range(10))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A two-image stand-in for the download, on a machine without Debian's package."""
    folder = tmp_path / "mirror"
    folder.mkdir()
    for name in builtin._SHA256:
        content = bytes(16) + b"\xff" * 2 * 784 if "images" in name else bytes(8) + b"\x03\x04"
        (folder / f"{name}.gz").write_bytes(gzip.compress(content))
        monkeypatch.setitem(builtin._SHA256, name, hashlib.sha256(content).hexdigest())
    monkeypatch.setattr(builtin, "_URL", folder.as_uri() + "/")
    monkeypatch.setattr(builtin, "_DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


def test_a_download_happens_once(mirror):
    (x, y), _ = fashion_mnist()
    assert (x.shape, x.dtype, x.min(), y.tolist()) == ((2, 1, 28, 28), np.float32, 1, [3, 4])
    mirror.rename(mirror.with_name("gone"))
    assert fashion_mnist()[1][1].tolist() == [3, 4]


def test_a_wrong_file_is_refused_and_not_cached(mirror, tmp_path):
    (mirror / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"other"))
    for folder in (None, mirror):
        with pytest.raises(DataError, match="checksum differs"):
            fashion_mnist(folder)
    assert not list(tmp_path.glob("cache/**/*.gz"))


def test_a_missing_file_is_named(mirror):
    (mirror / "train-images-idx3-ubyte.gz").unlink()
    with pytest.raises(DataError, match=r"Cannot download.*dataset-fashion-mnist"):
        fashion_mnist()
    with pytest.raises(DataError, match=r"Cannot read.*train-images"):
        fashion_mnist(mirror)
