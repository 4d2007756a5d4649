"""Tracing a training step or an evaluation, for every batch size."""

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fedet.compiler.capture.accuracy import Accuracy, AccuracyFinder
from fedet.compiler.capture.batch_size import BatchSize, Narrowed, symbolic_len
from fedet.compiler.capture.heads import ChunkedHeads
from fedet.compiler.capture.layers import Layers
from fedet.compiler.capture.recorder import Recorder, Refusal
from fedet.compiler.capture.replacing import Replacing
from fedet.compiler.capture.tokens import TokenCounter
from fedet.compiler.internals import FakeTensorMode, enable_python_dispatcher, without_value_checks
from fedet.compiler.ir.frozen import Stored, mapped
from fedet.compiler.ir.graph import INPUT, UNSUPPORTED, Graph, Node, needed
from fedet.compiler.ir.sizes import Shape, Varying
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.normalization import traceable_averages
from fedet.compiler.ops.shapes import cast, full
from fedet.compiler.passes.pooled_loss import PooledLoss
from fedet.compiler.passes.recompute import recompute_activations, recompute_weights
from fedet.compiler.problems import Problems
from fedet.compiler.task import Task

_log = logging.getLogger("fedet.compiler")


@dataclass(frozen=True)
class Trace:
    """A graph and its results. Buffers and gradients belong to training, accuracy to eval."""

    graph: Graph
    loss: Node
    outputs: dict[str, Node]
    buffers: dict[str, Node]
    gradients: dict[str, Node]
    unused: tuple[str, ...]
    accuracy: Accuracy
    tokens: Node | None = None
    loss_only: bool = False
    pooled: PooledLoss | None = None

    @property
    def results(self) -> list[Node]:
        outputs = [] if self.loss_only else list(self.outputs.values())
        outputs += [self.tokens] if self.tokens else []
        return [self.loss, *outputs, *self.buffers.values(), *self.gradients.values()]

    @property
    def draws_noise(self) -> bool:
        """Whether an output depends on random numbers."""
        inputs = (node.args[0] for node in needed(self.outputs.values()) if node.op is INPUT)
        return any(key.startswith("noise ") for key in inputs)


class MoreBuffers(BaseException):
    """The model writes to these buffers too, although the example left their values alone."""


def trace_all(
    task: Task,
    sizes: Iterable[int],
    buffers: Collection[str],
    *,
    training: bool,
    rules: dict[Any, Any] | None = None,
    rearranged: bool = True,
) -> list[Trace]:
    """Traces that cover ``sizes`` between them, largest batch first. Mostly one does.

    ``rules`` take the place of the usual ones for their operators. Unless ``rearranged``, the
    graphs are left for the caller to `rearrange`.
    """
    traces, left = [], tuple(sizes)
    attempt, patched = left, False
    while left:
        try:
            traces.append(_trace(task, attempt, buffers, training, patched, rules or {}))
            attempt = left = tuple(size for size in left if size not in attempt)
        except Narrowed as narrowed:
            _log.debug("A trace holds only for batch sizes %s", narrowed.sizes, exc_info=True)
            fewer = narrowed.sizes if 0 < len(narrowed.sizes) < len(attempt) else attempt[-1:]
            # Suspect len(x) first, which can be helped.
            attempt, patched = fewer if patched else attempt, True
    for trace in traces if rearranged else ():
        rearrange(task, trace.graph, trace.results, training=training)
    return traces


def rearrange(task: Task, graph: Graph, results: list[Node], *, training: bool) -> None:
    """Apply the passes over the whole graph."""
    if training and task.recompute:
        recompute_activations(graph, results)
    if task.frozen:
        recompute_weights(graph)


def _trace(
    task: Task,
    sizes: tuple[int, ...],
    buffers: Collection[str],
    training: bool,
    patch: bool,
    rules: dict[Any, Any],
) -> Trace:
    batch, layers = BatchSize(sizes), Layers(task.model)
    recorder = Recorder(batch, layers)
    recorder.graph.rules, recorder.graph.length = rules, task.length
    recorder.graph.delegates, recorder.graph.packs = task.optimize, task.packs
    with contextlib.ExitStack() as stack:
        stack.enter_context(task.running(training=training))
        stack.enter_context(layers.watching())
        stack.enter_context(traceable_averages(task.model))
        stack.enter_context(without_value_checks())
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(FakeTensorMode(shape_env=batch.env, allow_non_fake_inputs=True))
        stack.enter_context(_silenced("torch._subclasses.fake_tensor"))
        if patch:
            stack.enter_context(symbolic_len())
        try:
            trace = _run(task, batch, recorder, layers, buffers, training)
            batch.confirm()
        except Refusal:
            raise Problems(recorder.problems) from None
        except Exception as error:
            batch.confirm()
            if len(sizes) > 1 and not recorder.problems:  # It may only dislike the symbol.
                _log.debug("No trace for batch sizes %s", sizes, exc_info=True)
                raise Narrowed(sizes[-1:]) from None
            raise Problems(recorder.problems or [recorder.failure(error)]) from error
    live = needed([*trace.results, *(() if training else trace.outputs.values())])
    missing = [n.args[0] for n in trace.graph.nodes if n.op is UNSUPPORTED and n in live]
    if recorder.problems or missing:
        raise Problems(recorder.problems + missing)
    dynamic = (size for node in live for size in node.shape if isinstance(size, Varying))
    if sizes[0] == 1 and any(size.values[0] < 1 for size in dynamic):
        raise Narrowed(sizes[1:])
    return trace


def _run(
    task: Task,
    batch: BatchSize,
    recorder: Recorder,
    layers: Layers,
    buffers: Collection[str],
    training: bool,
) -> Trace:
    graph, tensors = recorder.graph, task.tensors()

    def given(key: str, shape: Shape, dtype: torch.dtype) -> Value:
        return Value.of(graph.add(INPUT, (key,), map(batch.resolve, shape), dtype))

    for name in (*task.parameters, *buffers):
        tensor = tensors[name]
        recorder.declare(tensor, given(f"state {name}", tensor.shape, tensor.dtype))
    for name, weight in task.frozen.items():
        scale = None if weight.scale is None else graph.constant(weight.scale)
        node = Stored(mapped(graph, weight.values), scale).weight()
        recorder.declare(tensors[name], Value.of(node))
    for name in (name for name in task.packed if name not in buffers):
        graph.packable.add(node := graph.constant(tensors[name]))
        recorder.declare(tensors[name], Value.of(node))
    inputs = []
    for spec, example in zip(task.inputs, task.example.values(), strict=True):
        inputs.append(torch.empty(spec.shape_for(batch.rows), dtype=example.dtype))
        value = given(spec.name, inputs[-1].shape, example.dtype)
        value.node.may_be_nonfinite = not spec.finite
        recorder.bind(inputs[-1], value)

    found: dict[str, torch.Tensor | None] = {}
    finder, accuracy = AccuracyFinder(task, recorder.read), Accuracy()
    counter, plain = TokenCounter(), contextlib.nullcontext()
    heads = ChunkedHeads(recorder.read) if task.recompute else plain
    with recorder:
        with (
            Replacing(graph.rules),
            heads,
            counter if task.counts_tokens else plain,
            plain if training else finder.lineage,
        ):
            loss, outputs = task.call(inputs)
        if training:
            graph.backward_start = len(graph.nodes)
            layers.follow_backward(loss)
            with Replacing(graph.rules):  # A checkpointed layer runs its forward pass again.
                parameters = [*task.parameters.values()]
                results = torch.autograd.grad(loss, parameters, allow_unused=True)
            found = dict(zip(task.parameters, results, strict=True))
        elif task.has_loss:
            with Replacing(graph.rules), heads:
                accuracy = finder.find(loss, outputs, task.pair(inputs)[1])

    if training:
        written = {id(tensor) for tensor in recorder.overwritten}
        missed = [n for n, tensor in tensors.items() if id(tensor) in written and n not in buffers]
        recorder.problems += [
            f"{name}: forward changes this parameter in place. Remove the write, such as an "
            "embedding's max_norm."
            for name in missed
            if name in task.parameters
        ]
        recorder.problems += [
            f"{name}: a step changes this tensor, which is no buffer of the model. Register it "
            "there with register_buffer."
            for name, tensor in task.unregistered_tensors().items()
            if id(tensor) in written
        ]
        if missed and not recorder.problems:
            raise MoreBuffers(*missed)
    counts = {recorder.read(count).dense() for count in counter.counts}
    if task.counts_tokens and len(counts) != 1:
        recorder.problems.append(
            "weight_by='tokens' needs a loss with one mean cross_entropy or nll_loss over class "
            f"numbers, but this one has {len(counts)}."
        )
    gradients = {
        name: full(graph, tuple(tensors[name].shape), 0) if grad is None else recorder.read(grad)
        for name, grad in found.items()
    }
    result = recorder.read(loss).reshape().dense()
    return Trace(
        graph,
        loss=result,
        outputs={name: recorder.read(output).dense() for name, output in outputs.items()},
        buffers={
            name: cast(recorder.read(task.tensor(name)), tensors[name].dtype).dense()
            for name in (buffers if training else ())
        },
        gradients={name: gradient.dense() for name, gradient in gradients.items()},
        unused=tuple(name for name, gradient in found.items() if gradient is None),
        accuracy=accuracy,
        tokens=next(iter(counts), None),
        loss_only=task.recompute,
        pooled=PooledLoss(result) if task.has_loss and not training else None,
    )


@contextlib.contextmanager
def _silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    logger.disabled, was = True, logger.disabled
    try:
        yield
    finally:
        logger.disabled = was
