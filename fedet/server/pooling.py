"""The scores of the pooled rows, from the counts in the clients' replies."""

import math
from collections.abc import Mapping, Sequence

from fedet.metrics import BUILT_IN, TOLERANCE, Pooled, Ranked, kind_of
from fedet.runtime.metrics import Metric, function_of, output_of
from fedet.wire.protocol import Reply, Request
from fedet.wire.sums import Counting, Packed, total


class Pooling:
    """The pooled metrics of one evaluation: the server's, and any built-in one of a client's.

    Attributes:
        asked: What the requests must say.
        scores, notes: Those of the last replies that were taken.
        in_doubt: The metrics whose bins were too coarse in those. `asked` then has finer ones.
    """

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        functions = {name: function_of(metric) for name, metric in metrics.items()}
        self._metrics = {name: f for name, f in functions.items() if isinstance(f, Pooled)}
        self.asked = {
            name: Counting(kind=kind_of(metric), output=output_of(metrics[name]))
            for name, metric in self._metrics.items()
        }
        self.scores: dict[str, float] = {}
        self.notes: list[str] = []
        self.in_doubt: list[str] = []

    def counting(self, requests: Mapping[int, Request]) -> dict[int, Request]:
        """The same requests, for the metrics that are `asked`."""
        made = {r: r.with_terms(metrics=dict(self.asked) or None) for r in set(requests.values())}
        return {node: made[request] for node, request in requests.items()}

    def take(self, replies: Sequence[Reply]) -> None:
        for name, part in (each for reply in replies for each in reply.sums.items()):
            if name not in self.asked and part.counted.kind in BUILT_IN:
                self.asked[name], self._metrics[name] = part.counted, BUILT_IN[part.counted.kind]
        self.scores, self.notes, self.in_doubt = {}, [], []
        for name in self._metrics if replies else ():
            try:
                self._pool(name, replies)
            except Exception as error:
                self.scores[name] = math.nan
                self.notes.append(f"The pooled rows have no {name!r:.80}: {error!s:.200}")

    def give_up(self) -> None:
        self.notes += [
            f"{name!r:.80} may be off by more than {TOLERANCE}, since not all the clients counted "
            "again in finer bins."
            for name in self.in_doubt
        ]

    def _pool(self, name: str, replies: Sequence[Reply]) -> None:
        metric, how = self._metrics[name], self.asked[name]
        parts = [r.sums[name] for r in replies if name in r.sums]
        parts = [part for part in parts if part.counted.kind == how.kind]
        if (
            silent := len(replies)
            - len(parts)
            - sum(name in reply.undefined and name not in reply.sums for reply in replies)
        ):
            self.notes.append(
                f"{silent} client(s) sent no counts for {name!r:.80}. That needs fedet.client_app, "
                "and a metric of your own must be given to each client too."
            )
        counts = total(parts)
        self.scores[name] = metric.of(counts)
        if not math.isfinite(self.scores[name]):
            raise ValueError(f"it is {self.scores[name]}, as when all rows are of one class.")
        if isinstance(metric, Ranked):
            edges = metric.finer(counts, how.edges.array() if how.edges else None)
            if edges is not None:
                self.asked[name] = how.model_copy(update={"edges": Packed.of(edges, "<f4")})
                self.in_doubt.append(name)
