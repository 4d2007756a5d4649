"""A client's reply, once it has passed screening."""

from dataclasses import dataclass
from typing import Any

from flwr.app import Message

from fedet.aliases import Tensors
from fedet.wire.details import Details
from fedet.wire.messages import COUNT


@dataclass(kw_only=True)
class Reply:
    """A usable reply, apart from its arrays.

    Attributes:
        metrics: Its finite metrics, with a whole `COUNT`.
        weight: The metric that the strategy weighs by, if the client reports it.
        details: What one of fedet's clients says of itself.
        records: All its records but the model and the metrics.
        undefined: The names of the metrics that were not finite.
    """

    request: Message
    metrics: dict[str, Any]
    weight: float | None
    details: Details | None
    records: dict[str, Any]
    undefined: list[str]

    @property
    def client(self) -> int:
        return self.request.metadata.dst_node_id

    @property
    def own_weight(self) -> float:
        """Its weight in the mean, unless privacy sets another."""
        return float(self.weight or self.metrics[COUNT])

    def why_undefined(self, name: str) -> str:
        """A sentence on why a metric is undefined, if the client gave one."""
        lines = self.details.undefined if self.details else []
        why = next((line for line in lines if line.startswith(f"{name}: ")), "")
        return why and f"On client {self.client} {why.removeprefix(f'{name}: ')}."


@dataclass
class Update:
    """A training reply with its arrays: the model's, and after them the algorithm's uploads.

    Attributes:
        before: What the client started from. An upload starts from zero.
        after: What it returned, decoded, finite and in the same order.
        is_summed: Whether a worker has summed it with its neighbours. `after` is then their
            weighted sum on the first of them, and empty on the others.
    """

    reply: Reply
    before: Tensors
    after: Tensors
    is_summed: bool = False

    @property
    def client(self) -> int:
        return self.reply.client

    def with_arrays(self, before: Tensors, after: Tensors) -> "Update":
        return Update(self.reply, before, after, self.is_summed)
