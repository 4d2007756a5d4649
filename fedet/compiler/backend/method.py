"""Graphs as the instructions of one ExecuTorch method."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fedet.compiler.backend import arena, xnnpack
from fedet.compiler.backend.code import Code
from fedet.compiler.backend.container import Container, tensor_value
from fedet.compiler.backend.kernels import kernel_for
from fedet.compiler.backend.schedule import Step, own_outputs, schedule
from fedet.compiler.internals import pte_schema as pte
from fedet.compiler.ir.graph import (
    CONVOLUTION,
    INPUT,
    ITEM,
    LOOKUP,
    PRODUCTS,
    VIEW,
    Graph,
    Node,
    aten,
    evaluate,
)
from fedet.compiler.ir.sizes import Shape, Varying, is_static, largest, numel

ACTIVE = "active"
"""The key of an argument that, if false, makes the method return at once."""


@dataclass(frozen=True)
class Argument:
    """A tensor that a method is given. One that is ``borrowed`` is read where it is."""

    key: str
    shape: Shape
    dtype: torch.dtype
    borrowed: bool = False
    is_sequence: bool = False
    """Whether its axis 1 has the length that chooses a branch."""


@dataclass
class Summary:
    """What a method costs at its largest batch, and what each of its instructions is for."""

    flops: int = 0
    delegated_flops: int = 0
    delegate_bytes: int = 0
    labels: dict[int, tuple[str, str]] = field(default_factory=dict)


def emit_method(
    container: Container,
    name: str,
    arguments: Sequence[Argument],
    weights: Mapping[str, torch.Tensor],
    branches: Sequence[tuple[Graph, Sequence[Node]]],
    *,
    delegate: bool,
) -> Summary:
    """Add a method that returns the outputs of the branch for its batch's size, then ``weights``.

    Branches share the weights and the arena. The first one is for the largest batch.
    """
    summaries = _Writer(container, arguments, weights).write(name, branches, delegate)
    summaries[0].delegate_bytes = max(summary.delegate_bytes for summary in summaries)
    return summaries[0]


class _Writer(Code):
    def __init__(
        self,
        container: Container,
        arguments: Sequence[Argument],
        weights: Mapping[str, torch.Tensor],
    ) -> None:
        super().__init__()
        self._container = container
        self._named: dict[str, int] = {}
        self._outputs: dict[int, int] = {}
        self._shared: dict[int, int] = {}
        self._fixed = self._end = arena.START
        for a in arguments:
            offset = None if a.borrowed else self._reserve(numel(a.shape) * a.dtype.itemsize)
            self._named[a.key] = self.add(tensor_value(a.shape, a.dtype, offset=offset))
        self._inputs = list(self._named.values())
        for key, w in weights.items():
            data, offset = container.weight(w), self._reserve(w.nbytes)
            self._named[key] = self.add(
                tensor_value(tuple(w.shape), w.dtype, data=data, offset=offset)
            )
        self._weights = [self._named[key] for key in weights]
        self._exits = [self.skip_unless(self._named[ACTIVE])] if ACTIVE in self._named else []
        self._length: Any = None
        self._rows: Any = None
        if sequence := next((a for a in arguments if a.is_sequence), None):
            self._length = self._size(sequence, 1)
        if batched := next((a for a in arguments if not is_static(a.shape)), None):
            self._batch_size, self._rows = largest(batched.shape[0]), self._size(batched, 0)

    def write(
        self, name: str, branches: Sequence[tuple[Graph, Sequence[Node]]], delegate: bool
    ) -> list[Summary]:
        conditional = len(branches) > 1
        if self._rows is not None:
            self._require(self._rows, {rows for graph, _ in branches for rows in graph.sizes})
        if self._length is not None:
            self._require(self._length, {graph.length or 0 for graph, _ in branches})
        owned = [own_outputs(graph, outputs, alone=conditional) for graph, outputs in branches]
        if conditional:
            self._share_outputs(owned)
        summaries = [
            self._branch(graph, outputs, delegate, conditional)
            for (graph, _), outputs in zip(branches, owned, strict=True)
        ]
        self.land(*self._exits)
        outputs = [self._outputs[i] for i in range(len(self._outputs))] + self._weights
        size = self._end + arena.aligned(1)  # XNNPACK may read a little past a tensor's end.
        self.finish(self._container, name, self._inputs, outputs, size)
        return summaries

    def _size(self, argument: Argument, axis: int) -> int:
        return self.scalar("aten::sym_size.int", self._named[argument.key], self.literal(axis))

    def _require(self, size: int, allowed: Collection[int]) -> None:
        """Fail the call, by a look past a table's end, unless the scalar ``size`` is allowed."""
        if len(allowed) < max(allowed):
            cell, place = self.add(tensor_value((), torch.int64, offset=0)), self.add(pte.Int(0))
            self._select(
                torch.tensor([n not in allowed for n in range(max(allowed) + 1)]).long(), size, cell
            )
            self.call("aten::_local_scalar_dense", [cell, place])
            self._select(torch.zeros(1, dtype=torch.int64), place, cell)

    def _branch(
        self, graph: Graph, outputs: Sequence[Node], delegate: bool, conditional: bool
    ) -> Summary:
        steps = schedule(graph, outputs, delegate)
        self._sizes = graph.sizes
        self._ids: dict[Any, int] = {}
        self._numbers: dict[Any, int] = {}
        placed = {outputs[i].base: at - self._fixed for i, at in self._shared.items()}
        self._offsets, size = arena.plan(steps, outputs, placed)
        self._end = max(self._end, self._fixed + size)
        skips = self._skip_other_sizes(graph) if conditional else []
        summary = Summary()
        for step in steps:
            self._step(step)
            _account(summary, step, len(self.instructions) - 1)
        for i, node in enumerate(outputs):
            if not conditional:
                self._outputs[i] = self._tensor(node)
            elif i not in self._shared:
                result = self._tensor(node)
                if i not in self._outputs:
                    self._outputs[i] = self.add(self.values[result])
                self.instructions.append(pte.MoveCall(result, self._outputs[i]))
        self.land(*skips)
        return summary

    def _share_outputs(self, branches: Sequence[Sequence[Node]]) -> None:
        """Give each output of one fixed shape a tensor that all branches write to.

        ExecuTorch's C++ ``TrainingModule`` keeps the gradient tensors of its first call.
        """
        for i, nodes in enumerate(zip(*branches, strict=True)):
            first = nodes[0]
            if is_static(first.shape) and len({(node.shape, node.dtype) for node in nodes}) == 1:
                self._shared[i] = offset = self._reserve(first.nbytes)
                self._outputs[i] = self.add(tensor_value(first.shape, first.dtype, offset=offset))

    def _skip_other_sizes(self, graph: Graph) -> list[Any]:
        skips = [self.skip_unless(self._number(Varying((True,) * len(graph.sizes))))]
        if self._length is not None:
            length = self.literal(graph.length)
            fits = self.scalar("executorch_prim::eq.Scalar", self._length, length)
            skips.append(self.skip_unless(fits))
        return skips

    def _step(self, step: Step) -> None:
        node = step.nodes[0]
        if step.delegated:
            by_column, named = xnnpack.packed_by_column(step.nodes), self._container.named
            packed = {x: named(evaluate(x), x in by_column) for x in step.reads if x.packed}
            reads = [x for x in step.reads if not x.packed]
            blob = self._container.blob(xnnpack.serialize(step.nodes, reads, step.writes, packed))
            self.delegate(blob, [*map(self._tensor, reads + step.writes)])
        elif node.op is VIEW:
            self._view(node)
        elif node.op is ITEM:
            self._ids[node] = self._ids[node.args[0], node.args[1]]
        elif node.op is LOOKUP:
            self._look_up(node.args[0], node.dtype, node.shape, self._tensor(node))
        else:
            self._kernel(node)

    def _view(self, node: Node) -> None:
        source = self._tensor(node.base)
        original = self.values[source]
        view = tensor_value(node.shape, node.dtype)
        view.allocation_info = original.allocation_info
        view.data_buffer_idx = 0 if original.allocation_info else original.data_buffer_idx
        self._ids[node] = self.add(view)
        if not is_static(node.shape) or not (view.allocation_info or view.data_buffer_idx):
            varying = [size for size in node.shape if isinstance(size, Varying)]
            sizes = [-1 if [size] == varying else size for size in node.shape]
            args = [source, self._argument(sizes, "List[int]"), self._ids[node]]
            self.call("executorch_prim::et_view.default", args)

    def _kernel(self, node: Node) -> None:
        # By one number, the plain kernel multiplies by the reciprocal, which rounds twice.
        by_number = node.op is aten.div.Tensor and numel(node.args[1].shape) == 1
        kernel = kernel_for(aten.div.Tensor_mode if by_number else node.op)
        given = dict(zip((a.name for a in node.op._schema.arguments), node.args, strict=False))
        given |= node.kwargs
        args = [
            self._argument(given.get(a.name, a.default_value), str(a.type))
            for a in kernel._schema.arguments
            if not a.is_out
        ]
        if node.results:
            start = self._fixed + self._offsets[node]
            places = zip(node.results, arena.result_offsets(node), strict=False)
            outs = [self.add(tensor_value(*meta, offset=start + at)) for meta, at in places]
            self._ids.update({(node, i): out for i, out in enumerate(outs)})
            returned = self.add(pte.TensorList(outs))
        else:
            outs = [returned := self._tensor(node)]
        self.call(f"{kernel._schema.name}.{kernel._overloadname}", [*args, *outs, returned])

    def _tensor(self, node: Node) -> int:
        if node.op is INPUT:
            return self._named[node.args[0]]
        if node not in self._ids:
            if node in self._offsets:
                value = tensor_value(
                    node.shape, node.dtype, offset=self._fixed + self._offsets[node]
                )
            else:
                assert node.value is not None
                value = tensor_value(
                    node.shape, node.dtype, data=self._container.constant(node.value)
                )
            self._ids[node] = self.add(value)
        return self._ids[node]

    def _argument(self, value: Any, kind: str) -> int:
        if isinstance(value, Node):
            return self._tensor(value)
        if isinstance(value, Varying):
            return self._number(value)
        if isinstance(value, list | tuple):
            if "List[float]" in kind:
                return self.add(pte.DoubleList([float(item) for item in value]))
            if "List[bool]" in kind:
                return self.add(pte.BoolList(list(value)))
            items = [self._argument(item, "") for item in value]
            if "List[Optional[Tensor]]" in kind:
                return self.add(pte.OptionalTensorList(items))
            return self.add((pte.TensorList if "Tensor" in kind else pte.IntList)(items))
        if isinstance(value, torch.dtype):
            return self.literal(int(tensor_value((), value).scalar_type))
        if isinstance(value, torch.memory_format | torch.layout | torch.device):
            return self.literal(None)
        return self.literal(float(value) if "float" in kind and value is not None else value)

    def _number(self, number: Varying) -> int:
        """A scalar that holds the value of ``number`` at this call's batch size."""
        if number.values == self._sizes and type(number.values[0]) is int:
            return self._rows
        key = (type(number.values[0]), number)
        if key not in self._numbers:
            dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}[key[0]]
            cell = self.add(tensor_value((), dtype, offset=0))
            self._numbers[key] = self.add(pte.Int(0))
            self._look_up(number, dtype, (), cell)
            self.call("aten::_local_scalar_dense", [cell, self._numbers[key]])
        return self._numbers[key]

    def _look_up(self, number: Varying, dtype: torch.dtype, shape: Shape, out: int) -> None:
        by_rows = dict(zip(self._sizes, number.values, strict=True))
        length = self._batch_size + 1
        table = torch.tensor([by_rows.get(rows, 0) for rows in range(length)], dtype=dtype)
        self._select(table.view(length, *shape), self._rows, out)

    def _select(self, table: torch.Tensor, index: int, out: int) -> None:
        constant = self._container.constant(table)
        data = self.add(tensor_value(tuple(table.shape), table.dtype, data=constant))
        self.call("aten::select_copy.int_out", [data, self.literal(0), index, out, out])

    def _reserve(self, size: int) -> int:
        self._fixed += arena.aligned(size)
        return self._fixed - arena.aligned(size)


def _account(summary: Summary, step: Step, instruction: int) -> None:
    nodes = [node for node in step.nodes if node.op not in (VIEW, ITEM, LOOKUP)]
    if not nodes:
        return
    summary.flops += (flops := sum(map(work, nodes)))
    heaviest = max(nodes, key=work)
    operator = _name(heaviest)
    summary.labels[instruction] = (
        heaviest.origin,
        f"XNNPACK {operator}" if step.delegated else operator,
    )
    if step.delegated:
        summary.delegated_flops += flops
        scratch = xnnpack.scratch_bytes(step.nodes, step.writes)
        summary.delegate_bytes = max(summary.delegate_bytes, scratch)


def _name(node: Node) -> str:
    return node.op if isinstance(node.op, str) else node.op.overloadpacket.__name__


def work(node: Node) -> int:
    """Its floating-point operations at the largest batch."""
    if node.op in PRODUCTS or node.op is CONVOLUTION:
        terms = node.args[1].shape[1:] if node.op is CONVOLUTION else node.args[-2].shape[-1:]
        return 2 * numel(node.shape) * numel(terms)
    name = _name(node)
    moves = name.endswith("_copy") or name in ("cat", "index_select", "full", "view")
    return 0 if moves or not node.operands else max(numel(x.shape) for x in (node, *node.operands))
