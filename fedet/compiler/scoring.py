"""Whether a program reports accuracy, and what the user is told if a classifier's does not."""

import warnings
from collections.abc import Sequence

import torch

from fedet.compiler.capture.trace import Trace
from fedet.compiler.eager import with_state
from fedet.compiler.problems import Problems
from fedet.compiler.task import Task, output_tensors
from fedet.errors import FedetWarning


def reports_accuracy(task: Task, traces: Sequence[Trace]) -> bool:
    """Whether what the eval traces count is, beyond doubt, the accuracy of the prediction."""
    found = traces[0].accuracy
    doubt = next((trace.accuracy.doubt for trace in traces if trace.accuracy.doubt), None)
    if doubt is None and found.assumed and _lowers_the_label(task, *found.assumed):
        doubt = f"the loss does not reward a high score for the label in output {found.assumed[0]}"
    if doubt is None:
        return found.counts is not None
    if task.accuracy_of is not None:
        raise Problems([f"accuracy_of is {task.accuracy_of!r}, but {doubt}."])
    warnings.warn(
        f"The program reports no accuracy, because {doubt}. Have the model return its class "
        "scores and name that output with accuracy_of=, or evaluate with a metric of your own.",
        FedetWarning,
        stacklevel=4,
    )
    return False


def _lowers_the_label(task: Task, name: str, axis: int) -> bool:
    """Whether training pushes the label's entry down, as it does for a distance."""
    with with_state(task, {}, training=False), torch.enable_grad():
        x, y = task.pair(task.batch(task.batch_size))
        output = task.forward(x)
        scores = output_tensors(output)[name]
        if not scores.requires_grad:
            return False
        (slope,) = torch.autograd.grad(task.loss(output, y), scores, materialize_grads=True)
        labels = y.long().clamp(0, scores.shape[axis] - 1).unsqueeze(axis)
        return bool((slope.gather(axis, labels).squeeze(axis) * (y >= 0)).sum() > 0)
