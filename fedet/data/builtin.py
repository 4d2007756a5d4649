"""Two small image data sets, as `(train, test)` pairs of float32 images in [0, 1] and labels."""

import gzip
import hashlib
import io
import os
import zlib
from pathlib import Path

import numpy as np

from fedet.errors import DataError
from fedet.storage import write_atomic

Pair = tuple[np.ndarray, np.ndarray]

_DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
_LARGEST_FILE = 48_000_000  # More than any of the four, so a longer file fails its checksum.
# Of the unpacked files, because Debian compresses them anew.
_SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def digits() -> tuple[Pair, Pair]:
    """scikit-learn's 1,797 handwritten digits, of shape (1, 8, 8). Every fifth is held out.

    The data is by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
    """
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise DataError("The digits come with scikit-learn: pip install 'fedet[demo]'.") from error
    pixels, labels = load_digits(return_X_y=True)
    x, y = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8), labels.astype(np.int64)
    held_out = np.arange(len(y)) % 5 == 0
    return (x[~held_out], y[~held_out]), (x[held_out], y[held_out])


def fashion_mnist(folder: str | os.PathLike[str] | None = None) -> tuple[Pair, Pair]:
    """Zalando Research's Fashion-MNIST: 60,000 and 10,000 images of shape (1, 28, 28).

    It is read from `folder`, which holds the four IDX files, gzipped or not. With no folder it
    comes from Debian's `dataset-fashion-mnist`, or else is downloaded once into the user's cache.
    Each file is checked against its SHA-256.
    """
    if folder is None:
        folder = _DEBIAN_FOLDER if _DEBIAN_FOLDER.is_dir() else _download()
    train_x, train_y, test_x, test_y = (_read(Path(folder), name) for name in _SHA256)
    return _pair(train_x, train_y), _pair(test_x, test_y)


def _pair(images: bytes, labels: bytes) -> Pair:
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


def _read(folder: Path, name: str) -> bytes:
    path = folder / name if (folder / name).is_file() else folder / f"{name}.gz"
    try:
        with path.open("rb") as file:
            return _unpacked(file.read(_LARGEST_FILE), name, origin=path)
    except OSError as error:
        raise DataError(
            f"Cannot read {path}: {error.strerror}. Name the folder that holds Fashion-MNIST's "
            "four IDX files."
        ) from error


def _unpacked(data: bytes, name: str, *, origin: object) -> bytes:
    try:
        is_packed = data.startswith(b"\x1f\x8b")
        content = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_LARGEST_FILE) if is_packed else data
    except (OSError, EOFError, zlib.error):
        content = b""
    if hashlib.sha256(content).hexdigest() != _SHA256[name]:
        raise DataError(
            f"{origin} is not Fashion-MNIST's {name}: its checksum differs. Get a fresh copy."
        )
    return content


def _download() -> Path:
    # Imported here because every trainer imports this package, and these load TLS.
    import http.client
    import urllib.request

    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(cache, "fedet", "fashion-mnist")
    for name in _SHA256:
        path, url = folder / f"{name}.gz", f"{_URL}{name}.gz"
        if path.exists():
            continue
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                data = response.read(_LARGEST_FILE)
        except (OSError, http.client.HTTPException) as error:
            raise DataError(
                f"Cannot download {url}: {error}. Install Debian's dataset-fashion-mnist, or name "
                "a folder that holds the four IDX files."
            ) from error
        _unpacked(data, name, origin=url)
        write_atomic(path, data)
    return folder
