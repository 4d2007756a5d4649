"""The settings of secure aggregation."""

import itertools
import math
import numbers
from dataclasses import dataclass, field

from fedet.checks import flag, require_positive, whole
from fedet.errors import ConfigError
from fedet.privacy.masks import levels

# Flower quantises to int32 and masks in int64 whatever these are, so wide ones cost nothing.
FLOWER_LEVELS, FLOWER_MODULUS = 2**30, 2**52
# The default number of shares lets an update be exposed, and a round be lost, with these chances.
_EXPOSURE, _LOSS = 2.0**-40, 2.0**-20


@dataclass(frozen=True, kw_only=True)
class SecAgg:
    """Secure aggregation by Flower's SecAgg+: the server learns only the weighted mean.

    Attributes:
        shares: How many clients hold a share of each one's keys: a number, or a fraction of
            those sampled. The cost for a client grows with it. None is as few as are safe with
            `corrupt` and `dropouts`, which in a round of up to about 90 is all.
        threshold: How many of those must stay to the end of the round: a number or a fraction.
        corrupt: The fraction of a round's clients that may collude with the server.
        dropouts: The fraction that may drop out.
        max_examples: The size of the largest client.
        max_value: The largest change of a value on such a client or, under Flower's masks, the
            largest value. A smaller client has more room in proportion. One that has too little
            drops out, and says so.
        flower_masks: Use Flower's masks, so that its own clients can be in one sum with fedet's.
            A server can search their 32-bit seeds.
    """

    shares: int | float | None = None
    threshold: int | float = 2 / 3
    corrupt: float = 0.2
    dropouts: float = 0.1
    max_examples: int = 65_536
    max_value: float = 8.0
    flower_masks: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        whole("max_examples", self.max_examples, 1, FLOWER_LEVELS)
        require_positive("max_value", self.max_value)
        for name in ("corrupt", "dropouts"):
            require_positive(name, getattr(self, name), below=1)
        for name, least in (("shares", 3), ("threshold", 2)):
            if (value := getattr(self, name)) is None and name == "shares":
                continue
            # Flower would read the number 1 as the fraction 1.0, and 3.0 as three times all.
            is_count = isinstance(value, numbers.Integral) and int(value) >= least
            if not is_count and not (isinstance(value, float) and 0 < value <= 1):
                raise ConfigError(
                    f"{name} is {value!r}, but must be an int of at least {least}, or a float "
                    "above 0 and at most 1."
                )
            object.__setattr__(self, name, int(value) if is_count else float(value))
        flag("flower_masks", self.flower_masks)
        if type(self.shares) is type(self.threshold) is int and self.threshold >= self.shares | 1:
            raise ConfigError(
                f"threshold is {self.threshold}, but must be less than shares, {self.shares}."
            )

    @property
    def min_clients(self) -> int:
        """The fewest clients with which a round can succeed."""
        return next(count for count in itertools.count(2) if self._suffice(count))

    def check(self, clients: int) -> None:
        """Refuse a round of `clients` that would fail even if none dropped out."""
        if not self._suffice(clients):
            raise ConfigError(
                f"SecAgg(shares={self.shares!r}, threshold={self.threshold:.3g}) cannot work in a "
                f"round of {clients} client(s). It needs at least 2, and as many holders of shares "
                "as its threshold. Sample more clients, or lower the threshold."
            )

    def error_bound(self, mean_examples: float, clients: int = 2) -> float:
        """How far rounding can move a value of the mean, in a round of `clients` of that size."""
        steps = min(FLOWER_LEVELS // 2, levels(whole("clients", clients, 1, FLOWER_LEVELS // 2)))
        return self.largest_product / steps / mean_examples

    @property
    def largest_product(self) -> float:
        """The bound on a client's number of examples times a value, or times its change."""
        return self.max_value * self.max_weight

    @property
    def max_weight(self) -> float:
        """`max_examples` as a power of two, so that no client's weight is rounded."""
        return float(2 ** (int(self.max_examples) - 1).bit_length())

    def sizes(self, clients: int) -> tuple[int, int]:
        """How many hold a share of each client's keys, and how many of those must stay."""
        # A client has as many neighbours on each side of it in a ring, and keeps one share itself.
        if self.shares is None:
            shares = self._safe_shares(clients)
        elif isinstance(self.shares, int):
            shares = self.shares | 1
        elif (shares := min(round(self.shares * clients) | 1, clients)) <= 2:
            shares = clients
        if isinstance(self.threshold, int):
            return shares, self.threshold
        return shares, max(round(self.threshold * shares), 2)

    def _safe_shares(self, clients: int) -> int:
        """The fewest that meet the conditions of Bell et al. (2020), or else all.

        No client may have a threshold of corrupt neighbours, nor too few that stay, and the honest
        ones that stay must be connected. A ring is cut only by half a neighbourhood in a row.
        """
        if isinstance(self.threshold, float):
            others = max(clients - 1, 1)
            corrupt, gone = (share * clients / others for share in (self.corrupt, self.dropouts))
            for neighbours in range(2, others, 2):
                threshold = max(round(self.threshold * (neighbours + 1)), 2)
                cut = min(corrupt + gone, 1) ** (neighbours // 2)
                exposed = _tail(neighbours, threshold, corrupt) + cut
                lost = _tail(neighbours, neighbours - threshold + 1, gone)
                if clients * exposed < _EXPOSURE and clients * lost < _LOSS:
                    return neighbours + 1
        return clients

    def _suffice(self, clients: int) -> bool:
        shares, threshold = self.sizes(clients)
        return threshold <= min(shares, clients)


def _tail(draws: int, hits: int, share: float) -> float:
    """Hoeffding's bound on the chance of so many hits or more, which holds without replacement."""
    if (rate := hits / draws) <= share:
        return 1.0
    misses = (draws - hits) * math.log((1 - share) / (1 - rate)) if rate < 1 else 0
    return math.exp(hits * math.log(share / rate) + misses)
