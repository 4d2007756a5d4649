"""The ε that a message spends. It is checked before training, and saved before the reply."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedet.accounting import Ledger, Release, least_noise
from fedet.client.state import Store
from fedet.device import Device, Limits
from fedet.device.ledger import LedgerFile, from_tensors, to_tensors
from fedet.errors import ConfigError, DeclinedError, NonFiniteError, StateError
from fedet.privacy.dp import LocalDP
from fedet.runtime import FitResult, RecordDP, Trainer

# To stay within a target, the noise may rise to this many times what a fresh ledger would need.
_MOST_NOISE = 2


class Budget:
    """Charges a node's DP to its device's ledger or, if it has no device, to one in `store`.

    Args:
        rounds: The number of the run's last round, if the server gives it.
        number: That of this round.
    """

    def __init__(
        self,
        record_dp: RecordDP | None,
        local_dp: LocalDP | None,
        device: Device | None,
        store: Store,
        rounds: int | None = None,
        number: int | None = None,
    ) -> None:
        self._record_dp, self._local_dp = record_dp, local_dp
        self._rounds, self._number = rounds, number
        self._book: LedgerFile | _StoredLedger = _StoredLedger(store)
        self._limits = Limits()
        if device is not None:
            self._book, self._limits = device.ledger, device.limits

    def fit(self, trainer: Trainer, data: Any, options: Mapping[str, Any]) -> FitResult:
        """`trainer.fit` with DP-SGD, if the budget has room for all the steps that it may take."""
        assert self._record_dp is not None
        ledger, private = self._with_local_dp(self._book.read()), self._record_dp
        # A target's noise is found here, from the device's ledger.
        noise = private.noise_multiplier
        private = dataclasses.replace(private, noise_multiplier=1, target_epsilon=None, rounds=None)
        planned = trainer.spending(data, **{**options, "record_dp": private})
        if noise is None:
            noise = self._noise_for_target(ledger, planned.sample_rate, planned.steps)
        release = Release(noise, planned.sample_rate)
        self._require_room(ledger.plus(release, planned.steps))
        private = dataclasses.replace(private, noise_multiplier=noise)
        try:
            result = trainer.fit(data, **{**options, "record_dp": private})
        except NonFiniteError:  # The failure depends on the noised gradients, so it costs ε too.
            self._charge(release, planned.steps)
            raise
        self._charge(release, result.steps)
        return result

    def require_room_for_local_dp(self) -> None:
        self._require_room(self._with_local_dp(self._book.read()))

    def charge_local_dp(self) -> None:
        assert self._local_dp is not None
        self._charge(self._local_dp.release, 1)

    def epsilon(self) -> float:
        """All that the ledger holds, at the δ of this node's DP."""
        settings = self._record_dp or self._local_dp
        assert settings is not None
        return self._book.read().epsilon(settings.delta)

    def _with_local_dp(self, ledger: Ledger) -> Ledger:
        return ledger if self._local_dp is None else ledger.plus(self._local_dp.release)

    def _charge(self, release: Release, count: int) -> None:
        with self._book.locked():  # Another process may have spent since the first check.
            self._require_room(ledger := self._book.read().plus(release, count))
            self._book.write(ledger)

    def _require_room(self, ledger: Ledger) -> None:
        caps = [("the device's max-epsilon", self._limits.max_epsilon, self._limits.delta)]
        if (private := self._record_dp) is not None:
            caps.append(("its target_epsilon", private.target_epsilon, private.delta))
        for name, cap, delta in caps:
            if cap is not None and not (spent := ledger.epsilon(delta)) <= cap:
                raise DeclinedError(
                    f"This round would take the client's ε to {spent:.4g} over all its runs, and "
                    f"{name} is {cap:g}.",
                    code="budget",
                )

    def _noise_for_target(self, ledger: Ledger, rate: float, steps: int) -> float:
        """The noise that spreads the target over all rounds, or more if too much is spent."""
        private = self._record_dp
        assert private is not None and private.target_epsilon is not None
        target, rounds, left = (private.target_epsilon, private.delta), private.rounds, 1
        if rounds is None:
            if (rounds := self._rounds) is None:
                raise ConfigError(
                    "target_epsilon is shared out over a run's rounds, and this server does not "
                    "say how many it has. Give RecordDP its rounds=, or run fedet.server_app."
                )
            left = min(max(rounds - (self._number or rounds) + 1, 1), rounds)
        share = _least_noise((), *target, rate, steps * rounds)

        def suffices(noise: float) -> bool:
            return _keeps(ledger.plus(Release(noise, rate), steps * left), *target)

        if suffices(share):
            return share
        if not suffices(_MOST_NOISE * share):
            raise DeclinedError(
                f"The client's ε is {self._book.read().epsilon(private.delta):.4g} "
                f"over all its runs, which leaves too little of its target_epsilon of "
                f"{private.target_epsilon:g} for {left} more round(s).",
                code="budget",
            )
        return _least_noise(ledger.counts, *target, rate, steps * left)


def _keeps(ledger: Ledger, epsilon: float, delta: float) -> bool:
    return ledger.epsilon(delta) <= epsilon


@functools.lru_cache(maxsize=1024)
def _least_noise(spent: Any, epsilon: float, delta: float, rate: float, count: int) -> float:
    ledger = Ledger(dict(spent))
    return least_noise(lambda n: _keeps(ledger.plus(Release(n, rate), count), epsilon, delta))


class _StoredLedger:
    """The ledger of a simulated node, which is in its state."""

    _KEY = "ledger"
    _VERSION = 1

    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self) -> Ledger:
        if (tensors := self._store.get(self._KEY)) is None:
            return Ledger()
        if (version := tensors["version"].item()) > self._VERSION:
            raise StateError(f"The node's privacy ledger has version {version}. Upgrade fedet.")
        return from_tensors(tensors)

    def write(self, ledger: Ledger) -> None:
        self._store[self._KEY] = to_tensors(ledger) | {"version": np.array([self._VERSION])}

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
