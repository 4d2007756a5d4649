"""Running statistics under a server optimiser: averaged, never optimised.

A running variance is a measurement, not a parameter. FedAdam moves each value by about its
learning rate a round, whatever the value's size, which takes a small variance below 0.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from flwr.common import ndarrays_to_parameters

from fedet.server.flower import strategies
from fedet.wire import messages
from fedet.wire.arrays import from_npy, from_record, to_record


def is_averaged(optimizer: Any) -> bool:
    """Whether `averaged` applies. A subclass's own aggregation may add noise, which must stay."""
    return strategies.is_stock(getattr(optimizer, _method_name(optimizer)))


@contextlib.contextmanager
def averaged(
    strategy: strategies.Strategy, names: Sequence[str], buffers: Collection[str]
) -> Iterator[None]:
    """Have the server optimiser in `strategy`, if any, return the weighted mean of `buffers`.

    This acts on the optimiser itself, so a DP wrapper around it still clips and noises them.
    """
    optimizer = strategies.optimizer(strategy)
    wanted = {index: name for index, name in enumerate(names) if name in buffers}
    if optimizer is None or not wanted or not is_averaged(optimizer):
        yield
        return
    method = _method_name(optimizer)
    stock = getattr(optimizer, method)

    def aggregate_train(server_round: int, replies: Any) -> Any:
        replies = list(replies)
        contents = [reply.content for reply in replies if reply.has_content()]
        updates = [messages.read_arrays(content) for content in contents]
        weights = [messages.read_metrics(c)[optimizer.weighted_by_key] for c in contents]
        record, metrics = stock(server_round, replies)
        if not record:
            return record, metrics
        means = {
            name: np.average([u[name] for u in updates], 0, weights) for name in wanted.values()
        }
        return to_record(from_record(record) | means), metrics

    def aggregate_fit(server_round: int, results: Any, failures: Any) -> Any:
        updates = [list(map(from_npy, result.parameters.tensors)) for _, result in results]
        weights = [result.num_examples for _, result in results]
        parameters, metrics = stock(server_round, results, failures)
        if parameters is None:
            return parameters, metrics
        arrays = list(map(from_npy, parameters.tensors))
        for index in wanted:
            arrays[index] = np.average([update[index] for update in updates], 0, weights)
        return ndarrays_to_parameters(arrays), metrics

    setattr(optimizer, method, aggregate_fit if method == "aggregate_fit" else aggregate_train)
    try:
        yield
    finally:
        delattr(optimizer, method)


def _method_name(optimizer: Any) -> str:
    return (
        "aggregate_fit" if isinstance(optimizer, strategies.LegacyStrategy) else "aggregate_train"
    )
