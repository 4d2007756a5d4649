"""`export`: dry run, trace, assemble, check."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fedet.checks import flag
from fedet.compiler.assemble import assemble
from fedet.compiler.capture.trace import MoreBuffers, Trace, trace_all
from fedet.compiler.check import Checker, sizes_to_check
from fedet.compiler.dry_run import DryRun, dry_run
from fedet.compiler.problems import Problems
from fedet.compiler.scoring import reports_accuracy
from fedet.compiler.task import Task
from fedet.program import Program


def export(
    model: torch.nn.Module,
    loss: Callable[..., torch.Tensor],
    example: Any,
    *,
    optimize: bool = True,
    accuracy_of: str | int | None = None,
) -> Program:
    """Compile ``loss(model(x), y)`` and its gradients into a program, and check it against eager.

    The model is left as it was found. Each module trains in the mode that it is in now.

    Args:
        model: Its parameters with ``requires_grad`` are the ones that train.
        loss: Any function of the model's output and ``y`` that gives a scalar tensor.
        example: A batch ``(x, y)``, whose length is the program's largest batch size. ``x`` may be
            a tuple or a dict of tensors, which become the model's arguments. If ``x`` or the
            whole example is a table, the program keeps the names of its columns.
        optimize: Whether to run on XNNPACK. Without it the program has no delegate, and is slow.
        accuracy_of: The output whose accuracy evaluation reports, by key or position. The default
            is the one that the loss compares with the labels. If that leaves doubt, there is no
            accuracy, and a warning says why.

    Raises:
        ExportError: The model cannot be trained on ExecuTorch. It lists each cause that was found.

    >>> import torch, fedet
    >>> batch = torch.randn(8, 4), torch.randint(0, 3, (8,))
    >>> program = fedet.export(torch.nn.Linear(4, 3), torch.nn.CrossEntropyLoss(), batch)
    >>> [tensor.name for tensor in program.manifest.state]
    ['weight', 'bias']
    """
    task, optimize = Task(model, loss, example, accuracy_of), flag("optimize", optimize)
    facts = dry_run(task)
    try:
        traces = _trace_both(task, facts)
    except MoreBuffers as more:
        names = (*facts.buffers, *more.args)
        facts = replace(facts, buffers=tuple(name for name in task.tensors() if name in names))
        traces = _trace_both(task, facts)
    facts = replace(facts, accuracy=reports_accuracy(task, traces[False]))
    program, mismatches = _build(task, facts, traces, optimize)
    if mismatches and all(rows == 1 for _, rows in mismatches) and task.batch_size > 1:
        # A symbolic trace assumes more than one row. Give a single row a trace of its own.
        for training, _ in mismatches:
            parts = (range(2, task.batch_size + 1), [1])
            traces[training] = [
                trace
                for sizes in parts
                for trace in trace_all(task, sizes, facts.buffers, training=training)
            ]
        program, mismatches = _build(task, facts, traces, optimize)
    if mismatches:
        raise Problems(next(iter(mismatches.values())))
    return program


def _trace_both(task: Task, facts: DryRun) -> dict[bool, list[Trace]]:
    """The traces for training and for evaluation, or an error with the problems of both."""
    traces, problems = {}, list(facts.problems)
    for training, fewest in (
        (True, facts.batching.min_rows),
        (False, facts.batching.min_eval_rows),
    ):
        sizes = range(fewest, task.batch_size + 1)
        try:
            traces[training] = trace_all(task, sizes, facts.buffers, training=training)
        except Problems as error:
            if not training and not problems:
                hint = "This is in eval mode, where the model and the loss must work as well."
                raise Problems([*error.problems, hint]) from error.__cause__
            problems += error.problems
            cause = error.__cause__
    if problems:
        raise Problems(problems) from (cause if len(traces) < 2 else None)
    return traces


def _build(
    task: Task, facts: DryRun, traces: dict[bool, list[Trace]], optimize: bool
) -> tuple[Program, dict[tuple[bool, int], list[str]]]:
    """The program, and how it differs from eager by mode and batch size."""
    program = assemble(task, facts, traces[True], traces[False], delegate=optimize)
    checker = Checker(task, program)
    return program, {
        (training, rows): found
        for training, group in traces.items()
        for rows in sizes_to_check(trace.graph.sizes for trace in group)
        if (found := checker.mismatches(rows, training=training))
    }
