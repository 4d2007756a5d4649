"""Whether a model and its loss treat each example by itself, as DP-SGD needs."""

from fedet.compiler.dry_run import DryRun
from fedet.compiler.problems import Problems, abridged
from fedet.compiler.task import Task


def require_separate_rows(task: Task, facts: DryRun) -> None:
    """Refuse a task in which one example's gradient is not its own."""
    if facts.buffers:
        raise Problems(abridged([f"{name}: a step updates this buffer." for name in facts.buffers]))
    if facts.batching.min_rows > 1:
        raise Problems(["per_example=True needs a model and a loss that take a single row."])
