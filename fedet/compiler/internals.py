"""Every private name of torch and ExecuTorch that the compiler relies on."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._pytree import tree_flatten_with_path

from fedet.runtime.bindings import quiet

_handlers = list(logging.root.handlers)
with quiet():  # These log deprecation notices, and configure the root logger.
    from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn_schema
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
        serialize_xnnpack_binary,
    )
    from executorch.exir import schema as pte_schema
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
    from executorch.exir.tensor import scalar_type_enum
logging.root.handlers[:] = _handlers

__all__ = [
    "ConstantSource",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "PTEFile",
    "ShapeEnv",
    "TorchDispatchMode",
    "decomposition_table",
    "enable_python_dispatcher",
    "masks_taken_as_given",
    "next_autograd_number",
    "pte_schema",
    "real_tensors",
    "scalar_type_enum",
    "serialize_pte_binary",
    "serialize_xnnpack_binary",
    "tree_flatten_with_path",
    "xnn_schema",
]

next_autograd_number = torch._C._autograd._get_sequence_nr


@contextlib.contextmanager
def masks_taken_as_given() -> Iterator[None]:
    """``nn.Transformer`` reads a mask's values to see if it is causal, which is only a hint."""
    module = torch.nn.modules.transformer
    detect = module._detect_is_causal_mask
    module._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    try:
        yield
    finally:
        module._detect_is_causal_mask = detect
