"""Runs of nodes as XNNPACK graphs. Weights are ordinary inputs, unless they are packed."""

import functools
import math
import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from fedet.compiler.internals import serialize_xnnpack_binary
from fedet.compiler.internals import xnn_schema as xnn
from fedet.compiler.ir.frozen import is_widening
from fedet.compiler.ir.graph import CONVOLUTION, MAX_POOL, PRODUCTS, Node, aten
from fedet.compiler.ir.panels import is_narrow
from fedet.compiler.ir.sizes import is_static, largest

_INPUT, _OUTPUT, _INTERNAL = 1, 2, 0xFFFFFFFF
_TRANSPOSE_B, _KEEP_DIMS = 1, 0x40
_ABSENT, _BY_NAME = 2**32 - 1, 2**64 - 1
MAX_RANK, _MAX_NODES = 6, 64

_PLAIN = {
    aten.add.Tensor: xnn.XNNAdd,
    aten.sub.Tensor: xnn.XNNSubtract,
    aten.mul.Tensor: xnn.XNNMultiply,
    aten.div.Tensor: xnn.XNNDiv,
    aten.maximum.default: xnn.XNNMaximum,
    aten.minimum.default: xnn.XNNMinimum,
    aten.abs.default: xnn.XNNAbs,
    aten.neg.default: xnn.XNNNegate,
    aten.ceil.default: xnn.XNNCeiling,
    aten.floor.default: xnn.XNNFloor,
    aten.clamp.default: xnn.XNNClamp,
    aten.exp.default: xnn.XNNExp,
    aten.gelu.default: xnn.XNNGelu,
    aten.hardswish.default: xnn.XNNHardswish,
    aten.sigmoid.default: xnn.XNNSigmoid,
    aten.tanh.default: xnn.XNNTanh,
    aten.rsqrt.default: xnn.XNNReciprocalSquareRoot,
    aten._softmax.default: xnn.XNNSoftmax,
}
_OTHERS = (*PRODUCTS, aten.permute_copy.default, aten.mean.dim)
_DROPS_NAN = aten.exp.default, aten.maximum.default, aten.minimum.default
# Its square root is left out. That is NaN at infinity, and wrong near the largest float.


def supports(node: Node) -> bool:
    if node.op in (CONVOLUTION, MAX_POOL):
        return True
    if is_widening(node):
        return len(node.shape) <= MAX_RANK
    if node.op not in _PLAIN and node.op not in _OTHERS:
        return False
    if node.op is aten.clamp.default and not is_static(node.args):
        return False
    if (
        node.op is aten.rsqrt.default and node.may_be_nonfinite
    ):  # An iteration, which zero may upset.
        return False
    if node.op in _DROPS_NAN and any(operand.may_be_nonfinite for operand in node.operands):
        return False
    return all(
        n.dtype == torch.float32 and 0 < len(n.shape) <= MAX_RANK and 0 not in n.shape
        for n in (node, *node.operands)
    )


def operands(node: Node) -> list[Node]:
    """What ``node`` reads. A product reads its right operand from before a transpose."""
    if node.op in PRODUCTS and _is_transpose(node.args[-1]):
        return [*node.args[:-1], node.args[-1].args[0]]
    return node.operands


def packable(node: Node) -> list[Node]:
    """The operands that XNNPACK can pack at load, if they are constants: a weight and a bias."""
    if node.op in (aten.mm.default, aten.addmm.default) and supports(node):
        *bias, _, weight = operands(node)
        return [*bias, weight] if weight.known and all(b.known for b in bias) else []
    return []


def packed_by_column(nodes: Collection[Node]) -> set[Node]:
    """The packed weights in ``x @ weight``. In ``x @ weight.T`` they are packed another way."""
    return {node.args[-1] for node in nodes if node.op in PRODUCTS and node.args[-1].packed}


def _is_transpose(node: Node) -> bool:
    return node.op is aten.permute_copy.default and node.args[1] in ([1, 0], [0, 2, 1])


def ends_run(run: Collection[Node], node: Node) -> bool:
    """Whether ``node`` should start a new call, which keeps all its inputs and outputs alive.

    A call stays within one layer, except that XNNPACK fuses a clamp into what feeds it.
    """
    if node.op is aten.clamp.default and node.args[0] in run:
        return False
    # In one call with its product, a widened weight takes a workspace of its rows squared.
    if is_widening(node) or any(map(is_widening, run)):
        return True
    # Within a call the weight cache knows a weight by its address, whichever way it is packed.
    products = [other for other in (*run, node) if other.op in PRODUCTS]
    by_row = (operands(other)[-1] for other in products if _is_transpose(other.args[-1]))
    if not packed_by_column(products).isdisjoint(by_row):
        return True
    return len(run) >= _MAX_NODES or any(other.origin != node.origin for other in run)


def scratch_bytes(nodes: Sequence[Node], writes: Collection[Node]) -> int:
    """An estimate of the workspace of one call: its inner tensors, and packed right operands."""
    last = {operand: node for node in nodes for operand in operands(node)}
    held, peak = 0, 0
    inner = {node for node in nodes if node not in writes}
    for node in nodes:
        held += node.nbytes * (node in inner)
        peak = max(peak, held + (node.args[-1].nbytes if node.op in PRODUCTS else 0))
        held -= sum(x.nbytes for x in set(operands(node)) if x in inner and last[x] is node)
    return peak


def serialize(
    nodes: Sequence[Node], reads: Sequence[Node], writes: Sequence[Node], packed: Mapping[Node, str]
) -> bytes:
    """The graph of one call. ``packed`` gives the key of each weight in the file's named data."""
    ids = {node: i for i, node in enumerate(dict.fromkeys([*reads, *writes, *packed, *nodes]))}
    external = len(reads) + len(writes)
    values = [
        _typed(
            node,
            xnn.XNNTensorValue(
                datatype=xnn.XNNDatatype.xnn_datatype_fp32,
                num_dims=len(node.shape),
                dims=[largest(size) for size in node.shape],
                constant_buffer_idx=i - external + 1 if node in packed else 0,
                external_id=i if i < external else _INTERNAL,
                flags=_INPUT if i < len(reads) else _OUTPUT if i < external else 0,
                id_out=i,
            ),
        )
        for node, i in ids.items()
    ]
    graph = xnn.XNNGraph(
        version="0",
        xnodes=[_define(node, [ids[x] for x in (*operands(node), node)]) for node in nodes],
        xvalues=values,
        num_externs=external,
        input_ids=list(range(len(reads))),
        output_ids=list(range(len(reads), external)),
        constant_data=[
            xnn.ConstantDataOffset(0, 0),
            *(xnn.ConstantDataOffset(_BY_NAME, node.nbytes, key) for node, key in packed.items()),
        ],
    )
    return _compile(pickle.dumps(graph))


def _typed(node: Node, value: Any) -> Any:
    """XNNPACK has no plain int8, but widens a quantised one with a scale of 1 to the same."""
    if node.dtype != torch.int8:
        return xnn.XValue(value)
    value.datatype = xnn.XNNDatatype.xnn_datatype_qint8
    return xnn.XValue(xnn.XNNQuantizedTensorValue(value, xnn.PerTensorQuant(1.0, 0)))


@functools.lru_cache(maxsize=4096)
def _compile(pickled: bytes) -> bytes:
    """Each call starts ``flatc``, and tiles, time steps and repeated blocks are mostly alike."""
    return serialize_xnnpack_binary(pickle.loads(pickled), bytearray())


def _is_fully_connected(node: Node) -> bool:
    """Only that operator takes a bias or packed weights, or has a kernel for narrow results."""
    if node.op is not aten.mm.default:
        return node.op is aten.addmm.default
    return operands(node)[1].packed or is_narrow(largest(node.shape[1]))


def _define(node: Node, ids: list[int]) -> Any:
    limits = None
    if _is_fully_connected(node):
        bias, rows, weight, result = [_ABSENT, *ids][-4:]
        flags = _TRANSPOSE_B * (not _is_transpose(node.args[-1]))  # It expects (outputs, inputs).
        body = xnn.XNNFullyConnected(rows, weight, bias, result, flags)
    elif node.op is CONVOLUTION:
        _, kernel, bias, stride, padding, dilation, groups, extra = node.args
        outputs, *size, inputs = kernel.shape
        window = *padding, *padding, *size, *stride, *dilation
        tensors = *ids[:2], ids[2] if bias else _ABSENT, ids[-1]
        kind = xnn.XNNConv2d if extra is None else xnn.XNNConvTranspose2d
        body = kind(*window, inputs, outputs // groups, groups, *extra or (0, 0), *tensors, 0)
    elif node.op is MAX_POOL:
        _, size, stride, padding = node.args
        body = xnn.XNNMaxPooling2d(*padding, *padding, *size, *stride, 1, 1, *ids, 0)
    elif node.op in PRODUCTS:
        body = xnn.XNNBatchMatrixMultiply(*ids, _TRANSPOSE_B * _is_transpose(node.args[1]))
    elif node.op is aten.permute_copy.default:
        body = xnn.XNNStaticTranspose(len(node.shape), node.args[1], *ids, 0)
    elif node.op is aten.sqrt.default:  # For Adam alone, which must fail at infinity anyway.
        body = xnn.XNNSquareRoot(*ids, 0)
    elif is_widening(node):
        body = xnn.XNNConvert(*ids, 0)
    elif node.op is aten.mean.dim:
        body = xnn.XNNGlobalAvgPooling2d(*ids, _KEEP_DIMS)
    else:
        body = _PLAIN[node.op](*ids, 0)
    if node.op is aten.clamp.default:
        low, high = node.args[1:]
        limits = xnn.OutputMinMax(_limit(low, "-inf"), _limit(high, "+inf"))
    return xnn.XNode(body, 0, limits)


def _limit(bound: float | None, absent: str) -> float | str:
    return absent if bound is None or math.isinf(bound) else float(bound)
