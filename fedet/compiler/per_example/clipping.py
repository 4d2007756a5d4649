"""The method that clips each example's gradient, and adds them up."""

import math
from typing import NamedTuple

import torch

from fedet.compiler.capture.trace import rearrange, trace_all
from fedet.compiler.ir.graph import INPUT, Graph, Node, aten, needed
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops.elementwise import clamp, maximum
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.shapes import concat
from fedet.compiler.per_example.gradients import gradients_of
from fedet.compiler.per_example.vmap import WHOLE, Examples, for_each
from fedet.compiler.task import Task

NORM, SCALE, COUNTED = "clipping norm", "scale", "counted"
"""The method's own inputs. ``COUNTED`` is 1 for each parameter that trains, and 0 for the rest."""


class Clipping(NamedTuple):
    """Its results are each example's squared norm, then ``SCALE`` times each parameter's sum."""

    graph: Graph
    results: list[Node]


def most_rows(task: Task) -> int:
    """The rows of one call. Two standard deviations more than a batch hold 97% of the draws."""
    spare = 0 if task.recompute else math.ceil(2 * math.sqrt(task.batch_size))
    return max(task.batch_size + spare, 2)


def trace_clipping(task: Task) -> Clipping:
    """Raises `NotImplementedError` with what cannot be done for a whole batch at once."""
    (step,) = trace_all(task, [1], (), training=True, rules=WHOLE, rearranged=False)
    own = [spec.name for spec in task.inputs if spec.batched]
    examples = Examples(step.graph, needed(step.gradients.values()), own, most_rows(task))
    graph, rows = examples.graph, examples.rows

    def given(key: str, *shape: int) -> Value:
        return Value.of(graph.add(INPUT, (key,), shape, torch.float32))

    gradients, squares = {}, []
    for name, node in step.gradients.items():
        graph.origin = f"the norms of {name}"
        gradients[name] = gradients_of(node, examples)
        squares.append(for_each(gradients[name].squared_norms(), rows).reshape(1, rows))
    graph.origin, limit = "clipping", given(NORM, 1)
    squared = total(concat(squares, 0) * given(COUNTED, len(squares), 1), [0]).reshape(rows)
    norms = pointwise(aten.sqrt.default, clamp(squared, 0, None))
    weights = limit / maximum(norms, limit) * given(SCALE, 1)
    results = [squared.dense()]
    for name, each in gradients.items():
        graph.origin = f"the sum of {name}"
        results.append(each.weighted_sum(weights).dense())
    rearrange(task, graph, results, training=True)
    return Clipping(graph, results)
