"""Statistics of the clients' training data, found with no training."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedet.algorithms.base import Algorithm
from fedet.algorithms.client_round import ClientRound
from fedet.algorithms.server_round import ServerRound
from fedet.algorithms.weights import Weights
from fedet.data.batch import InputSpec
from fedet.errors import ConfigError, FedetWarning
from fedet.runtime.blocks import blocks

# Under DP a client's sums go into the first of these sizes that holds its examples, as shares of
# it. So they fill the clipping norm, and nobody need know the largest client beforehand.
_SIZES = 4.0 ** np.arange(1, 13)
# A size is in use if its count is this many times the noise.
_SIGNIFICANT = 5


class Statistics(Algorithm):
    """Finds the number of examples, each input's mean and deviation, and the counts of labels.

    It trains nothing, takes one round, and leaves these in `result.server_state`:

    - `count`: the examples of the clients that replied. Under DP a sample stands for all clients.
    - `mean` and `std`: arrays in the shape of one example's input. A sequence has none.
    - `label_counts`: the examples in each class, if the targets are classes, or each 0 or 1.

    With several inputs or targets, each is a dict by the names in the program's manifest.

    Args:
        low, high: The range of the inputs: a number, an array that broadcasts to one example, or a
            dict of those by name. Central DP needs it, and clips each value to it. The narrower it
            is, the less noise there is. It must not come from the private data.
    """

    trains = False

    def __init__(self, low: Any = None, high: Any = None) -> None:
        if (low is None) != (high is None):
            raise ConfigError("Give Statistics both low and high, or neither.")
        self._range = None if low is None else (low, high)

    def start(self, server: ServerRound) -> None:
        inputs, targets = _inputs(server.manifest.inputs), _targets(server.manifest.inputs)
        ends = {spec.name: self._ends(spec) for spec in inputs}
        server.send["centre"] = {name: (low + high) / 2 for name, (low, high) in ends.items()}
        server.send["unit"] = {n: np.where(b > a, (b - a) / 2, 1) for n, (a, b) in ends.items()}
        if server.clipping_norm is None:
            return
        if inputs and self._range is None:
            raise ConfigError("Under DP, give Statistics each input's range as low= and high=.")
        shapes: dict[str, tuple[int, ...]] = {"count": (1,)}
        shapes |= {f"labels/{s.name}": (_classes(s) + 1,) for s in targets}
        shapes |= {f"{key}/{s.name}": _shape(s) for s in inputs for key in ("sum", "squares")}
        # The most that one example adds to the norm of each sum. All get an equal share of it.
        most = {key: math.sqrt(math.prod(shape)) for key, shape in shapes.items()}
        for spec in targets:
            most[f"labels/{spec.name}"] = math.prod(spec.shape_for(1, max(spec.lengths or [0])))
        share = 0.999 * server.clipping_norm / math.sqrt(len(most))
        server.send["gain"] = {key: np.array(share / norm) for key, norm in most.items()}
        server.expect["sums"] = {k: np.zeros((len(_SIZES), *shape)) for k, shape in shapes.items()}
        server.expect["noise"] = np.zeros(256)  # Every client sends zeros, so the mean shows it.

    def train(self, client: ClientRound) -> None:
        sums = _sums(client)
        if "gain" not in client.received:
            client.sums["sums"] = sums
            return
        place = min(int(np.searchsorted(_SIZES, len(client.data))), len(_SIZES) - 1)
        shares = sums * client.received["gain"] / max(_SIZES[place], len(client.data))
        at_place = np.arange(len(_SIZES)) == place
        client.send["sums"] = shares.map(lambda share: np.multiply.outer(at_place, share))
        client.send["noise"] = np.zeros(256)

    def update(self, server: ServerRound) -> None:
        sums: Any = server.sums.get("sums")
        if is_noisy := "gain" in server.send:
            sums, noise = _estimated(server)
        count = max(sums["count"].item(), 1)
        found: dict[str, dict[str, np.ndarray]] = {"mean": {}, "std": {}, "label_counts": {}}
        for spec in _inputs(server.manifest.inputs):
            centre, unit = server.send["centre"][spec.name], server.send["unit"][spec.name]
            mean, square = (sums[f"{key}/{spec.name}"] / count for key in ("sum", "squares"))
            # What is within the rounding of the squares is a constant.
            least = 8 * np.finfo(float).eps * math.sqrt(server.clients) * square
            variance = np.where(square - mean**2 > least, square - mean**2, 0)
            if is_noisy:  # A deviation that the noise hides is not 0, and a scaler divides by it.
                mean = mean.clip(-1, 1)
                variance = np.maximum(variance, noise[f"squares/{spec.name}"] / count).clip(0, 1)
            found["mean"][spec.name] = centre + unit * mean
            found["std"][spec.name] = unit * np.sqrt(variance)
        for spec in _targets(server.manifest.inputs):
            labels = np.rint(sums[f"labels/{spec.name}"].clip(0)).astype(np.int64)
            if spec.limit or spec.classes or labels[-1] <= is_noisy * labels[:-1].sum():
                found["label_counts"][spec.name] = labels[:-1]
        server.state = {"count": round(count)} | {
            key: each if len(each) > 1 else next(iter(each.values()))
            for key, each in found.items()
            if each
        }

    def _ends(self, spec: InputSpec) -> tuple[np.ndarray, np.ndarray]:
        try:
            low, high = (
                np.zeros(_shape(spec))
                + np.broadcast_to(end[spec.name] if isinstance(end, Mapping) else end, _shape(spec))
                for end in self._range or (-1, 1)
            )
            if not (np.isfinite(high - low).all() and (low <= high).all()):
                raise ValueError("they must be finite, and low must not be above high")
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(
                f"low and high do not give a range for the input {spec.name!r}, of which one "
                f"example has the shape {spec.shape[1:]}: {error!r:.200}."
            ) from None
        return low, high


def _estimated(server: ServerRound) -> tuple[Weights, Weights]:
    """The whole population's sums from the noisy mean, and the noise on each."""
    counts, noise = server.mean["sums"]["count"][:, 0], server.mean["noise"].std()
    if not len(clear := np.flatnonzero(counts > _SIGNIFICANT * noise)):
        text = "The noise nearly drowns these statistics. Ask more clients, or spend more ε."
        warnings.warn(text, FedetWarning, stacklevel=2)
    sizes = _SIZES[: max([counts.argmax(), *clear]) + 1]
    sums = server.mean["sums"].map(lambda each: np.tensordot(sizes, each[: len(sizes)], 1))
    scale = server.population / server.send["gain"]
    return sums * scale, scale * noise * np.linalg.norm(sizes)


def _sums(client: ClientRound) -> Weights:
    """The client's sums, in float64 and in units of the range. A batch is read at a time."""
    specs, count, received = client.manifest.inputs, len(client.data), client.received
    inputs, targets, first = _inputs(specs), _targets(specs), Weights()
    sums: dict[str, Any] = {"count": np.array([float(count)])}

    def add(key: str, value: np.ndarray) -> None:
        sums[key] = sums.get(key, 0.0) + value

    for batches, _ in blocks(client.data, np.arange(count), client.manifest.batch_size, specs):
        for spec, *parts in zip(specs, *(arrays for arrays, _ in batches), strict=True):
            if spec in inputs:
                rows = np.concatenate(parts).reshape(-1, *_shape(spec))
                rows = (rows - received["centre"][spec.name]) / received["unit"][spec.name]
                rows = rows.clip(-1, 1) if "gain" in received else rows
                # Differences from one example are small, so rounding does not pile up in them.
                rows = rows - first.setdefault(spec.name, rows[0])
                add(f"sum/{spec.name}", rows.sum(axis=0))
                add(f"squares/{spec.name}", np.square(rows).sum(axis=0))
            elif spec in targets:
                labels, classes = np.concatenate(parts).ravel(), _classes(spec)
                labels = labels[labels != spec.ignore]
                known = np.where(np.isin(labels, range(classes)), labels, classes).astype(int)
                add(f"labels/{spec.name}", np.bincount(known, minlength=classes + 1))
    for name, shift in first.items():
        add(f"squares/{name}", shift * (2 * sums[f"sum/{name}"] + count * shift))
        add(f"sum/{name}", count * shift)
    return Weights(sums)


def _inputs(specs: tuple[InputSpec, ...]) -> list[InputSpec]:
    return [spec for spec in specs if spec.name[0] == "x" and spec.batched and not spec.lengths]


def _targets(specs: tuple[InputSpec, ...]) -> list[InputSpec]:
    """Those that may be classes. One without a known number of them must be a single 0 or 1."""
    batched = [spec for spec in specs if spec.name[0] == "y" and spec.batched]
    return [spec for spec in batched if spec.limit or math.prod(spec.shape[1:]) == 1]


def _classes(spec: InputSpec) -> int:
    return spec.limit or len(spec.classes or (0, 1))


def _shape(spec: InputSpec) -> tuple[int, ...]:
    return spec.shape[1:] or (1,)
