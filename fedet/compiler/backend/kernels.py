"""Which ATen operators the installed runtime has a kernel for."""

import functools
from typing import Any

from fedet.runtime.bindings import kernels

_names = functools.cache(kernels)


@functools.cache
def kernel_for(op: Any) -> Any:
    """The overload of ``op`` that writes into ``out`` arguments, if ExecuTorch can run it."""
    if any(str(result.type) == "List[Tensor]" for result in op._schema.returns):
        return None  # The splits. Their rules and decompositions serve instead.
    options = {"dtype", "layout", "device", "pin_memory"}

    def signature(overload: Any) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        return [(a.name, str(a.type)) for a in arguments if not a.is_out and a.name not in options]

    for name in op.overloadpacket.overloads():
        candidate = getattr(op.overloadpacket, name)
        has_out = any(argument.is_out for argument in candidate._schema.arguments)
        exists = f"{op._schema.name}.{name}" in _names()
        if exists and has_out and signature(candidate) == signature(op):
            return candidate
    return None
