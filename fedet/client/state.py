"""Where a client keeps tensors between rounds, and what it keeps there."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fedet.algorithms.weights import flatten, nest
from fedet.aliases import Tensors
from fedet.errors import DeclinedError
from fedet.wire.protocol import Request

LASTING = "personal"
_MARK, _RUN = "fedet/under-dp", "fedet/run"
_EARLIER = "fedet-earlier/"
_ROUND = _EARLIER + "fedet-round"


@runtime_checkable
class Store(Protocol):
    """One client's named sets of tensors. A dict is a store that lasts as long as the process.

    Keys are a program's digest and a fixed word, such as `3fa1….personal`.
    """

    def get(self, key: str, /) -> Tensors | None: ...

    def __setitem__(self, key: str, tensors: Tensors, /) -> None: ...


class ClientState:
    """What a client keeps in a store for one program. docs/formats.md gives the names.

    Args:
        under_dp: Mark new state as trained under DP, and use no state without that mark. Otherwise
            what was learnt with no noise would reach the update, and no ε would cover it.
    """

    def __init__(self, store: Store, digest: str, *, under_dp: bool = False) -> None:
        self._store, self._digest, self._under_dp = store, digest, under_dp

    def personal(self) -> Tensors:
        return self._get("personal")

    def own_model(self) -> Tensors:
        """What the client has in place of global tensors: by patterns, or by its last algorithm."""
        names = [key for key in self._get("algorithm") if "/" not in key]
        return self.personal() | (
            self.of_algorithm(names[-1], "").get(LASTING, {}) if names else {}
        )

    def keep_personal(self, tensors: Tensors) -> None:
        # Tensors that were personal in an earlier run are kept, since a later one may need them.
        self._put("personal", self.personal() | tensors)

    def residual(self, run: str) -> Tensors:
        """What top-k has yet to send. That of another run is a change to another model."""
        stored = self._get("residual")
        return stored if bytes(stored.pop(_RUN, b"")) == run.encode() else {}

    def keep_residual(self, run: str, tensors: Tensors) -> None:
        self._put("residual", tensors | {_RUN: np.frombuffer(run.encode(), np.uint8)})

    def of_algorithm(self, name: str, run: str) -> dict[str, Any]:
        """A copy of an algorithm's state. If another run left it, only `"personal"` is kept."""
        stored, prefix = self._get("algorithm"), f"{name}/"
        own = {k.removeprefix(prefix): a.copy() for k, a in stored.items() if k.startswith(prefix)}
        state = nest(own)
        if not state or stored[name].tobytes() == run.encode():
            return state
        return {key: value for key, value in state.items() if key == LASTING}

    def keep_for_algorithm(self, name: str, run: str, state: Mapping[str, Any]) -> None:
        stored = self._get("algorithm")
        if not state and name not in stored:
            return
        tensors = {k: array for k, array in stored.items() if k.partition("/")[0] != name}
        tensors[name] = np.frombuffer(run.encode(), np.uint8)
        tensors |= {f"{name}/{k}": np.array(a) for k, a in flatten(state, "client.state").items()}
        self._put("algorithm", tensors)

    def _get(self, kind: str) -> Tensors:
        stored = dict(self._store.get(f"{self._digest}.{kind}") or {})
        if stored.pop(_MARK, None) is not None or not self._under_dp or not stored:
            return stored
        if kind == "personal" or any(key.split("/")[1:2] == [LASTING] for key in stored):
            raise DeclinedError(
                "This client has personal tensors that were trained without record-level DP, and "
                f"ε would not cover them. Move state/{self._digest}/{kind}.safetensors out of "
                "its device's folder, or give it a new store.",
                code="state",
            )
        return {}

    def _put(self, kind: str, tensors: Tensors) -> None:
        mark = {_MARK: np.ones(1, np.uint8)} if self._under_dp else {}
        self._store[f"{self._digest}.{kind}"] = tensors | mark


def rewound(stored: Tensors, request: Request) -> tuple[Tensors, Tensors]:
    """What a round starts from, and what it must store beside its result to be taken back.

    An algorithm's two halves would disagree for good, as on the sum of Scaffold's controls, if a
    client kept what it made of uploads that the server missed.
    """
    earlier = {name: array for name, array in stored.items() if name.startswith(_EARLIER)}
    start = {name: array for name, array in stored.items() if name not in earlier}
    if request.stage != "train" or not getattr(request.terms.algorithm, "uploads", None):
        return start, earlier
    number = request.settings.server_round or 0
    if earlier.get(_ROUND, -1) < (request.terms.missed or number):
        earlier = {_EARLIER + name: a for name, a in start.items()} | {_ROUND: np.array(number)}
    return {n.removeprefix(_EARLIER): a.copy() for n, a in earlier.items() if n != _ROUND}, earlier
