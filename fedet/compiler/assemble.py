"""Traces as a finished program: its methods, its manifest and its digest."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata

import torch

from fedet._version import __version__
from fedet.compiler.backend.container import Container
from fedet.compiler.backend.method import ACTIVE, Argument, emit_method
from fedet.compiler.backend.optimizers import emit_optimizers
from fedet.compiler.capture.trace import Trace
from fedet.compiler.dry_run import DryRun
from fedet.compiler.frozen import build_base
from fedet.compiler.ir.graph import Node, needed
from fedet.compiler.ir.sizes import Varying, number, spread
from fedet.compiler.passes.pooled_loss import ROWS, SUMS
from fedet.compiler.passes.prefix import FEATURES, split_prefix
from fedet.compiler.passes.sparse import with_sparse_gradients
from fedet.compiler.per_example.clipping import COUNTED, NORM, SCALE, Clipping
from fedet.compiler.problems import Problems
from fedet.compiler.task import Task, dtype_name
from fedet.data.batch import InputSpec
from fedet.program import Program
from fedet.program import manifest as m
from fedet.program.file import seal, with_base


def assemble(
    task: Task,
    facts: DryRun,
    training: Sequence[Trace],
    evaluation: Sequence[Trace],
    clipping: Sequence[Clipping] = (),
) -> Program:
    manifest = _describe(task, facts, training, evaluation)
    tensors = task.tensors()
    batch = [_batch_argument(spec, task.batch_size) for spec in manifest.inputs]
    live = needed(node for t in evaluation for node in t.outputs.values())
    everything: list[Trace | Clipping] = [*training, *evaluation, *clipping]
    live |= needed(node for t in everything for node in t.results)
    nodes = (node for t in everything for node in t.graph.nodes if node in live)
    base, spec, keys = build_base(task, nodes) or (None, None, [])
    mapped = [
        Argument(key, tensor.shape, getattr(torch, tensor.dtype), borrowed=True)
        for key, tensor in zip(keys, spec.tensors if spec else (), strict=True)
    ]
    state = [
        Argument(f"state {s.name}", s.shape, tensors[s.name].dtype, borrowed=s.trainable)
        for s in manifest.state
    ]
    container = Container()
    emit = functools.partial(emit_method, container, delegate=task.optimize)

    weights = {f"state {name}": tensor for name, tensor in task.parameters.items()}
    step = [
        *batch,
        *(a for a in state if a.key not in weights),
        *_noise_arguments(manifest.noise),
        *mapped,
    ]
    arguments = [*step, *([Argument(ACTIVE, (), torch.bool)] if base else [])]
    branches = [(trace.graph, trace.results) for trace in training]
    cost = emit(m.TRAIN, arguments, weights, branches)
    count = len(training[0].results)
    container.add_constant_method(m.GRADIENTS_INDEX + m.TRAIN, [count - len(weights)])
    container.add_constant_method(m.PARAMETERS_INDEX + m.TRAIN, [count])
    container.add_constant_method(m.PARAMETER_NAMES + m.TRAIN, list(task.parameters))
    shapes = [tuple(tensor.shape) for tensor in task.parameters.values()]
    used = [name not in manifest.unused for name in task.parameters]
    emit_optimizers(container, shapes, used, delegate=task.optimize)
    arguments = [*step, *(a for key in weights for a in state if a.key == key)]
    batched = {spec.name for spec in manifest.features if spec.batched}
    if sparse := with_sparse_gradients(training):
        emit(m.SPARSE, arguments, {}, sparse.branches)
        container.add_constant_method(m.TABLES, sparse.tables)
    elif not (training[1:] or task.recompute) and (split := split_prefix(training[0], batched)):
        front = [(training[0].graph, [split.features])]
        emit(m.PREFIX, [*batch, *mapped], {}, front)
        arguments.insert(len(batch), Argument(FEATURES, split.features.shape, torch.float32))
        emit(m.REST, arguments, {}, [split.rest])

    rest = [*state, *_noise_arguments(manifest.eval_noise), *mapped]
    features = batch[: len(manifest.features)]
    branches = [(trace.graph, _evaluated(trace, manifest)) for trace in evaluation]
    emit(m.EVALUATE, [*batch, *rest], {}, branches)
    branches = [(trace.graph, list(trace.outputs.values())) for trace in evaluation]
    emit(m.PREDICT, [*features, *rest], {}, branches)

    if manifest.pooled and (pooled := evaluation[0].pooled):
        arguments = [
            Argument(SUMS, pooled.sums.shape, torch.float32),
            Argument(ROWS, (), torch.float32),
        ]
        emit(m.POOL, arguments, {}, [pooled.formula()], delegate=False)

    if clipping:
        manifest = replace(manifest, clip_rows=clipping[0].graph.sizes[-1])
        arguments = _clipping_arguments(manifest, [*state, *mapped])
        clipped = emit(m.CLIP, arguments, {}, clipping)
        cost.delegate_bytes = max(cost.delegate_bytes, clipped.delegate_bytes)

    manifest = replace(
        manifest,
        base=spec,
        flops=cost.flops,
        delegated_flops=cost.delegated_flops,
        delegate_bytes=cost.delegate_bytes,
    )
    container.add_constant_method(m.BUFFERS, [tensors[spec.name] for spec in manifest.buffers])
    container.add_constant_method(m.MANIFEST, [manifest.to_json()])
    container.add_constant_method(m.LABELS, [_pack_labels(cost.labels)])
    return with_base(seal(container.to_bytes()), None, base)


def _evaluated(trace: Trace, manifest: m.Manifest) -> list[Node]:
    counts = trace.accuracy.counts if manifest.accuracy else None
    sums = trace.pooled.sums if manifest.pooled and trace.pooled else None
    return [*trace.results, *filter(None, (counts, sums))]


def _batch_argument(spec: InputSpec, batch_size: int) -> Argument:
    shape = spec.shape_for(number(range(1, batch_size + 1)), spec.lengths and number(spec.lengths))
    return Argument(spec.name, shape, getattr(torch, spec.dtype), is_sequence=bool(spec.lengths))


def _clipping_arguments(manifest: m.Manifest, weights: Sequence[Argument]) -> list[Argument]:
    """Each example has the noise of a step with one row."""
    rows = range(1, (manifest.clip_rows or 1) + 1)
    noise = [
        replace(
            s, counts=tuple(n * count for count in s.counts[:: manifest.batch_size] for n in rows)
        )
        for s in manifest.noise
    ]
    return [
        *(_batch_argument(spec, len(rows)) for spec in manifest.inputs),
        *_noise_arguments(noise),
        *weights,
        *(Argument(key, (1,), torch.float32) for key in (NORM, SCALE)),
        Argument(COUNTED, (len(manifest.parameters), 1), torch.float32),
    ]


def _describe(
    task: Task, facts: DryRun, training: Sequence[Trace], evaluation: Sequence[Trace]
) -> m.Manifest:
    for traces in (training, evaluation):
        if len({(trace.unused, tuple(trace.outputs)) for trace in traces}) > 1:
            raise Problems(
                ["The model's outputs or layers change with the batch's size. Fix them."]
            )
    tensors, changed = task.tensors(), {*task.parameters, *training[0].buffers}
    state = [
        m.TensorSpec(name, tuple(t.shape), dtype_name(t.dtype), name in task.parameters)
        for name, t in tensors.items()
        if name in changed
    ]
    sources = {id(tensors[name]): name for name in changed}
    limits = training[0].graph.limits
    inputs = [
        replace(s, limit=limits[s.name][0], ignore=limits[s.name][1]) if s.name in limits else s
        for s in task.inputs
    ]
    return m.Manifest(
        method=m.TRAIN,
        batch_size=task.batch_size,
        inputs=tuple(inputs),
        state=tuple(state),
        state_dict=tuple(
            m.StateEntry(name, tuple(t.shape), dtype_name(t.dtype), sources.get(id(t)))
            for name, t in task.state_dict().items()
        ),
        min_rows=min(trace.graph.sizes[0] for trace in training),
        min_eval_rows=min(trace.graph.sizes[0] for trace in evaluation),
        rounding=facts.rounding,
        loss_only=task.recompute,
        counts_tokens=task.counts_tokens,
        pooled=facts.pooled,
        per_example=task.per_example,
        unused=training[0].unused,
        variances=tuple(s.name for s in state if s.name.rpartition(".")[2] == "running_var"),
        noise=_noise(training, task.batch_size),
        eval_noise=_noise(evaluation, task.batch_size),
        outputs=_outputs(evaluation[0], task),
        ordered=facts.batching.ordered,
        accuracy=facts.accuracy and all(trace.accuracy.counts for trace in evaluation),
        logits=evaluation[0].accuracy.logits,
        versions={
            "fedet": __version__,
            "executorch": metadata.version("executorch"),
            "torch": torch.__version__,
        },
    )


def _outputs(trace: Trace, task: Task) -> tuple[m.OutputSpec, ...]:
    def grows(size: object) -> bool:
        return isinstance(size, Varying) if len(trace.graph.sizes) > 1 else size == task.batch_size

    def axis(name: str, node: Node) -> int | None:
        axes = (i for i, size in enumerate(node.shape) if grows(size))
        return None if name in task.unpadded else next(axes, None)

    return tuple(m.OutputSpec(name, axis(name, node)) for name, node in trace.outputs.items())


def _noise(traces: Sequence[Trace], batch_size: int) -> tuple[m.NoiseSpec, ...]:
    """The random inputs that all traces share. Where a trace has no use for one, it is 1 long."""
    specs, lengths = [], sorted({trace.graph.length or 0 for trace in traces})
    for i in range(max(len(trace.graph.noise) for trace in traces)):
        counts, kinds = [1] * batch_size * len(lengths), set()
        for graph in (trace.graph for trace in traces if i < len(trace.graph.noise)):
            kinds.add(graph.noise[i][0])
            for rows, count in zip(
                graph.sizes, spread(graph.noise[i][1], len(graph.sizes)), strict=True
            ):
                counts[lengths.index(graph.length or 0) * batch_size + rows - 1] = count
        specs.append(m.NoiseSpec(min(kinds), tuple(counts)))
    return tuple(specs)


def _noise_arguments(specs: Sequence[m.NoiseSpec]) -> list[Argument]:
    return [Argument(f"noise {i}", (number(s.counts),), torch.float32) for i, s in enumerate(specs)]


def _pack_labels(labels: dict[int, tuple[str, str]]) -> str:
    """``[layer, operator, instructions]`` triples, for the profiler."""
    grouped: dict[tuple[str, str], list[int]] = {}
    for instruction, label in labels.items():
        grouped.setdefault(label, []).append(instruction)
    return json.dumps([[*label, found] for label, found in grouped.items()], separators=(",", ":"))
