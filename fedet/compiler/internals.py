"""Every private name of torch and ExecuTorch that the compiler relies on."""

# ruff: noqa: F401

import contextlib
import logging
from collections.abc import Iterator
from typing import cast

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_mode
from torch.utils._pytree import tree_flatten_with_path

from fedet.runtime.bindings import quiet

_handlers = list(logging.root.handlers)
with quiet():  # These log deprecation notices, and configure the root logger.
    from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn_schema
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
        serialize_xnnpack_binary,
    )
    from executorch.exir import schema as pte_schema
    from executorch.exir._serialize._named_data_store import NamedDataStore
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
    from executorch.exir.tensor import scalar_type_enum
logging.root.handlers[:] = _handlers

next_autograd_number = torch._C._autograd._get_sequence_nr


def is_checkpointed() -> bool:
    """Whether what autograd saves now goes through hooks, as under ``torch.utils.checkpoint``."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


_UNVERSIONED = "_fedet_unversioned"


def was_written(tensor: torch.Tensor, since: int = 0) -> bool:
    """Whether the tensor or a view of it may have been changed in place, after a version."""
    return tensor._version > since or hasattr(tensor.untyped_storage(), _UNVERSIONED)


def note_unversioned(tensor: torch.Tensor) -> None:
    """Note that ``tensor.data`` is in use, through which a write raises no version."""
    setattr(tensor.untyped_storage(), _UNVERSIONED, True)


def at_largest_batch(size: int | torch.SymInt) -> int:
    """A traced size at the trace's largest batch. Unlike ``int(size)``, this does not fix it."""
    return size if isinstance(size, int) else int(cast(int, size.node.hint))


@contextlib.contextmanager
def without_value_checks() -> Iterator[None]:
    """Switch off where PyTorch's own classes read a tensor's values, with no effect on results.

    ``nn.Transformer`` looks whether a mask is causal, and distributions validate their arguments.
    """
    module, distribution = torch.nn.modules.transformer, torch.distributions.Distribution
    detect, validates = module._detect_is_causal_mask, distribution._validate_args
    module._detect_is_causal_mask = lambda mask, is_causal=None, size=None: is_causal is True
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        module._detect_is_causal_mask = detect
        distribution.set_default_validate_args(validates)
