"""`export`: dry run, trace, assemble, check."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fedet.checks import flag
from fedet.compiler import frozen
from fedet.compiler.assemble import assemble
from fedet.compiler.capture.trace import MoreBuffers, Trace, trace_all
from fedet.compiler.check import Checker, sizes_to_check
from fedet.compiler.dry_run import DryRun, dry_run, find_autograd_in_eval
from fedet.compiler.dtypes import settle_dtypes
from fedet.compiler.lengths import at_each_length, evened, require_ignored_padding, vary_lengths
from fedet.compiler.per_example.check import first_mismatch
from fedet.compiler.per_example.clipping import trace_clipping
from fedet.compiler.per_example.mixing import require_lasting_weights, require_separate_rows
from fedet.compiler.plain import PlainLoop
from fedet.compiler.problems import Problems
from fedet.compiler.progress import Progress
from fedet.compiler.scoring import reports_accuracy
from fedet.compiler.task import Task
from fedet.errors import ConfigError, FedetWarning
from fedet.program import Program
from fedet.program.manifest import CLIP, TRAIN
from fedet.program.methods import read_methods

_LARGE = 10_000_000
_PLAIN_ROWS = 4
Traces = dict[bool, list[Trace]]
"""Those for training under True and those for evaluation under False, each from the largest."""
_SMALL_ARENA = 2**28
"""Compiled clipping may take these bytes, or else a few times what a plain step takes."""


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A trace makes millions of lasting objects, which Python's collector would scan many times."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_collecting_seldom()
def export(
    model: torch.nn.Module,
    loss: Callable[..., torch.Tensor],
    example: Any,
    *,
    optimize: bool = True,
    accuracy_of: str | int | None = None,
    quantize: str | None = None,
    recompute: bool = False,
    lengths: Iterable[int] | None = None,
    pad: Mapping[str, float | None] | None = None,
    weight_by: str = "rows",
    per_example: bool = False,
    pack: bool | None = None,
    progress: bool = True,
) -> Program:
    """Compile ``loss(model(x), y)`` and its gradients into a program, and check it against eager.

    The model is left as it was found. Each module trains in the mode that it is in now.

    Args:
        model: Its parameters with ``requires_grad`` are the ones that train.
        loss: Any function of the model's output and ``y`` that gives a scalar tensor.
        example: A batch ``(x, y)``, whose length is the program's largest batch size. ``x`` may be
            a tuple or a dict of tensors, which become the model's arguments. If ``x`` or the
            whole example is a table, the program keeps the names of its columns and classes.
        optimize: Whether to run on XNNPACK. Without it the program has no delegate, and is slow.
        accuracy_of: The output whose accuracy evaluation reports, by key or position. The default
            is the one that the loss compares with the labels. If that leaves doubt, there is no
            accuracy, and a warning says why.
        quantize: ``"int8"`` stores the frozen weights at a byte each.
        recompute: Train in less memory and more time, by computing activations again in the
            backward pass, and a large head's scores a chunk at a time.
        lengths: The sizes that axis 1 may have, in the inputs that have the example's length.
            Each batch is padded to the smallest that fits it.
        pad: The value to pad with, by input: ``"x"``, ``"y"`` or a key of either. The default is
            -100 for labels, which PyTorch's losses ignore, and 0 for all else. An input that is
            named here is a sequence whatever its length, unless its value is None.
        weight_by: What a batch counts for in ``fit``'s loss or an accumulated step: its ``"rows"``,
            or its ``"tokens"``, which are the targets that its cross-entropy does not ignore.
        per_example: Also compile the clipping of each example's gradient, for `RecordDP`.
        pack: Whether to keep the frozen weights in the form that multiplies fastest, which takes
            four or five times their memory. The default does so while they are under 8 MiB.
        progress: Whether a long export says on standard error what it is doing.

    Raises:
        ExportError: The model cannot be trained on ExecuTorch. It lists each cause that was found.

    >>> import torch, fedet
    >>> batch = torch.randn(8, 4), torch.randint(0, 3, (8,))
    >>> program = fedet.export(torch.nn.Linear(4, 3), torch.nn.CrossEntropyLoss(), batch)
    >>> [tensor.name for tensor in program.manifest.state]
    ['weight', 'bias']
    """
    if quantize not in (None, "int8"):
        raise ConfigError(f"quantize is {quantize!r:.80}, but must be 'int8' or None.")
    if pack is not None and flag("pack", pack) and quantize:
        raise ConfigError("pack=True spends the memory that quantize saves. Choose one of them.")
    if weight_by not in ("rows", "tokens"):
        raise ConfigError(f"weight_by is {weight_by!r:.80}, but must be 'rows' or 'tokens'.")
    example = example if lengths is None else evened(example, pad)
    plain = PlainLoop(model, loss)
    task = Task(model, loss, example, accuracy_of)
    task.recompute, task.counts_tokens = flag("recompute", recompute), weight_by == "tokens"
    task.optimize, task.per_example = flag("optimize", optimize), flag("per_example", per_example)
    settle_dtypes(task)
    find_autograd_in_eval(task)
    vary_lengths(task, lengths, pad)
    weights = sum(p.numel() for p in model.parameters() if not torch.nn.parameter.is_lazy(p))
    is_large = weights > _LARGE or bool(quantize or recompute or task.length)
    report = Progress(is_large=is_large, shown=flag("progress", progress))

    report.stage("running the model in PyTorch")
    facts = dry_run(task)
    if task.per_example:
        require_separate_rows(task, facts)
    require_ignored_padding(task)
    if rounding := frozen.set_aside(task, facts.buffers, quantize=bool(quantize), pack=pack):
        report.say(f"with int8 weights {rounding}")
    try:
        traces = _trace_both(task, facts, report)
    except MoreBuffers as more:
        names = (*facts.buffers, *more.args)
        for name in more.args:
            task.thaw(name)
        rounding = rounding if task.frozen else None
        facts = replace(facts, buffers=tuple(name for name in task.tensors() if name in names))
        traces = _trace_both(task, facts, report)
    facts = replace(facts, accuracy=reports_accuracy(task, traces[False]), rounding=rounding)
    if task.per_example and (pooled := traces[False][0].pooled):
        require_lasting_weights(task, pooled)
    program, mismatches = _build(task, facts, traces, report)
    if mismatches and all(rows == 1 for _, rows in mismatches) and task.batch_size > 1:
        # A symbolic trace assumes more than one row. Give a single row a trace of its own.
        for training, _ in mismatches:
            parts = (range(2, task.batch_size + 1), [1])
            traces[training] = _trace(task, facts, parts, training, report)
        program, mismatches = _build(task, facts, traces, report)
    if mismatches:
        raise Problems(next(iter(mismatches.values())))
    if task.per_example:
        try:
            facts = replace(facts, pooled=program.manifest.pooled)
            program = _with_clipping(task, facts, traces, report)
        except Exception as error:  # Whatever it is, the checked step of one row still works.
            reason = error if isinstance(error, NotImplementedError) else repr(error)
            warnings.warn(
                "DP-SGD will run this model one example at a time, which is exact but slower. "
                f"Clipping a whole batch at once is ruled out by {reason!s:.300}.",
                FedetWarning,
                stacklevel=3,
            )
    report.stage("checking two steps against the plain PyTorch loop")
    del traces
    _check_plainly(plain, task, program)
    return program


def _check_plainly(plain: PlainLoop, task: Task, program: Program) -> None:
    """On a few short rows, since this looks for faults in the set-up and not in the operators."""
    manifest, shortest = program.manifest, at_each_length(task)[-1]
    rows = min(task.batch_size, max(manifest.min_rows, manifest.min_eval_rows, _PLAIN_ROWS))
    rounded = {n: (w.values, w.scale) for n, w in task.frozen.items() if w.scale is not None}
    task.release()
    batch = shortest.pair(shortest.batch(rows))
    if found := plain.problems(program, batch, rounded, lambda: task.restoring(task.parts())):
        raise Problems(found)


def _with_clipping(task: Task, facts: DryRun, traces: Traces, report: Progress) -> Program:
    """The program with compiled clipping, or a `NotImplementedError` with what rules it out."""
    report.stage("compiling the clipping")
    clipping = [trace_clipping(each) for each in at_each_length(task)]
    program = assemble(task, facts, traces[True], traces[False], clipping)
    methods = read_methods(program.pte)
    size, plain = methods[CLIP].arena_bytes, methods[TRAIN].arena_bytes
    if size > max(_SMALL_ARENA, plain * (2 if task.recompute else 4)):
        raise NotImplementedError(f"the {size >> 20} MiB that it would take")
    report.stage("checking the clipping against PyTorch")
    if mismatch := first_mismatch(task, program):
        raise NotImplementedError(f"its check: {mismatch}")
    return program


def _trace_both(task: Task, facts: DryRun, report: Progress) -> Traces:
    """The traces for training and for evaluation, or an error with the problems of both."""
    traces, problems = {}, list(facts.problems)
    for training, fewest in (
        (True, facts.batching.min_rows),
        (False, facts.batching.min_eval_rows),
    ):
        sizes = range(fewest, task.batch_size + 1)
        try:
            traces[training] = _trace(task, facts, [sizes], training, report)
        except Problems as error:
            if not training and not problems:
                hint = "This is in eval mode, where the model and the loss must work as well."
                raise Problems([*error.problems, hint]) from error.__cause__
            problems += error.problems
            cause = error.__cause__
    if problems:
        raise Problems(problems) from (cause if len(traces) < 2 else None)
    return traces


def _trace(
    task: Task, facts: DryRun, parts: Sequence[Iterable[int]], training: bool, report: Progress
) -> list[Trace]:
    traces = []
    for each in at_each_length(task):
        report.stage(f"tracing {_case(each, training)}")
        try:
            for sizes in parts:
                traces += trace_all(each, sizes, facts.buffers, training=training)
        except Problems as error:
            hint = [] if each.length == task.length else [f"This is at length {each.length}."]
            raise Problems([*error.problems, *hint]) from error.__cause__
    return traces


def _build(
    task: Task, facts: DryRun, traces: Traces, report: Progress
) -> tuple[Program, dict[tuple[bool, int], list[str]]]:
    """The program, and how it differs from eager by mode and batch size."""
    report.stage("writing the program")
    first, *others = (trace.pooled for trace in traces[False] if trace.pooled)
    may_pool = first.is_needed and all(other.layout == first.layout for other in others)
    for pooled in (True, False) if may_pool else (False,):
        facts = replace(facts, pooled=pooled)
        program = assemble(task, facts, traces[True], traces[False])
        checker = Checker(task, program)
        if not pooled or checker.pools_rightly(at_each_length(task)[-1]):
            break
    mismatches = {}
    for training, group in traces.items():
        for each in at_each_length(task):
            report.stage(f"checking {_case(each, training)} against PyTorch")
            sizes = (trace.graph.sizes for trace in group if trace.graph.length == each.length)
            for rows in sizes_to_check(sizes):
                if found := checker.mismatches(each, rows, training=training):
                    mismatches[training, rows] = found
    return program, mismatches


def _case(task: Task, training: bool) -> str:
    mode = "training" if training else "evaluation"
    return f"{mode} at length {task.length}" if task.length else mode
