"""What an algorithm's server half works with."""

from dataclasses import dataclass, field
from typing import Any

from fedet.algorithms.weights import Weights
from fedet.aliases import Config
from fedet.program import Manifest


@dataclass(kw_only=True, slots=True)
class ServerRound:
    """One round on the server, as `Algorithm.start` and `Algorithm.update` see it.

    It holds means and never one client's tensors, so an algorithm works under SecAgg+ too. A value
    in `state`, `send`, `expect` or `mean` is a number, an array, or a dict of arrays.

    Attributes:
        round: The round's number, which is 0 in `start`.
        config: The round config.
        start: The shared trainable weights that the round began with.
        weights: Those that the strategy made of the updates. Set it to change the global model.
        mean: The mean of what the clients put in `client.send`, weighted as their updates are.
        sums: The total of what they put in `client.sums`, with no weights.
        manifest: The program's, with the shapes of its inputs.
        clipping_norm: Under central DP, the norm that a client's update and `send` share.
        state: What the server keeps from round to round. It is in the checkpoint.
        send: What the clients find in `client.received`, from the next round on.
        expect: An example of each value that the clients must send. Only its shapes count.
        clients: How many clients are in the mean.
        population: How many clients the federation has.
        examples: The total weight of the clients in the mean, usually their examples.
        population_examples: That of all clients. One that has not yet taken part counts as an
            average one.
    """

    round: int
    config: Config
    start: Weights
    weights: Weights
    manifest: Manifest
    clipping_norm: float | None = None
    sums: dict[str, Any] = field(default_factory=dict)
    mean: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    send: dict[str, Any] = field(default_factory=dict)
    expect: dict[str, Any] = field(default_factory=dict)
    clients: int = 0
    population: int = 0
    examples: float = 0.0
    population_examples: float = 0.0
