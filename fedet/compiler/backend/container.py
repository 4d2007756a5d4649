"""The parts of a .pte file that its methods share: constants, first weights and delegate blobs."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from fedet.compiler.internals import NamedDataStore, PTEFile, scalar_type_enum, serialize_pte_binary
from fedet.compiler.internals import pte_schema as pte
from fedet.compiler.ir.sizes import Shape, is_static, largest


def tensor_value(
    shape: Shape, dtype: torch.dtype, *, data: int = 0, offset: int | None = None
) -> Any:
    """A tensor whose first value is buffer ``data``, and which lives at ``offset`` of the arena."""
    dynamism = pte.TensorShapeDynamism
    return pte.Tensor(
        scalar_type=scalar_type_enum(dtype),
        storage_offset=0,
        sizes=[largest(size) for size in shape],
        dim_order=list(range(len(shape))),
        requires_grad=False,
        layout=0,
        data_buffer_idx=data,
        allocation_info=(
            None if offset is None else pte.AllocationDetails(1, offset % 2**32, offset // 2**32)
        ),
        shape_dynamism=dynamism.STATIC if is_static(shape) else dynamism.DYNAMIC_BOUND,
    )


def _raw(tensor: torch.Tensor) -> bytes:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


class Container:
    def __init__(self) -> None:
        self._plans: list[Any] = []
        self._constants: dict[bytes | None, int] = {None: 0}  # Index 0 means "no data".
        self._weights = [b""]
        self._blobs: dict[bytes, int] = {}
        self._named = NamedDataStore()

    def constant(self, tensor: torch.Tensor) -> int:
        return self._constants.setdefault(_raw(tensor) or b"\0", len(self._constants))

    def weight(self, tensor: torch.Tensor) -> int:
        self._weights.append(_raw(tensor))
        return len(self._weights) - 1

    def named(self, tensor: torch.Tensor, by_column: bool) -> str:
        """The key under which delegates find ``tensor``. The file holds it once for them all.

        ExecuTorch's weight cache, which is on in its builds for Apple's systems, keeps one packed
        form for each key. So each way of packing has its own.
        """
        data = _raw(tensor)
        key = hashlib.sha256(repr(tensor.shape).encode() + data).hexdigest()[:24] + "T" * by_column
        self._named.add_named_data(key, data, alignment=64)
        return key

    def blob(self, data: bytes) -> int:
        return self._blobs.setdefault(data, len(self._blobs))

    def add_method(
        self,
        name: str,
        values: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        instructions: Sequence[Any] = (),
        operators: Sequence[Any] = (),
        delegates: Sequence[Any] = (),
        arena: int = 0,
    ) -> None:
        chain = pte.Chain([*inputs], [*outputs], [*map(pte.Instruction, instructions)], None)
        self._plans.append(
            pte.ExecutionPlan(
                name=name,
                container_meta_type=pte.ContainerMetadata("", ""),
                values=[pte.EValue(value) for value in values],
                inputs=list(inputs),
                outputs=list(outputs),
                chains=[chain],
                operators=list(operators),
                delegates=list(delegates),
                non_const_buffer_sizes=[0, arena] if arena else [0],
            )
        )

    def add_constant_method(self, name: str, results: Sequence[int | str | torch.Tensor]) -> None:
        values = [
            tensor_value(tuple(result.shape), result.dtype, data=self.constant(result))
            if isinstance(result, torch.Tensor)
            else (pte.Int if isinstance(result, int) else pte.String)(result)
            for result in results
        ]
        self.add_method(name, values, [], range(len(values)))

    def to_bytes(self) -> bytes:
        program = pte.Program(
            version=0,
            execution_plan=self._plans,
            constant_buffer=[pte.Buffer(data or b"") for data in self._constants],
            backend_delegate_data=[pte.BackendDelegateInlineData(blob) for blob in self._blobs],
            segments=[],
            constant_segment=pte.SubsegmentOffsets(0, []),
        )
        named = self._named.get_named_data_store_output() if self._named.buffers else None
        file = PTEFile(program, [pte.Buffer(data) for data in self._weights], named)
        return bytes(serialize_pte_binary(file, constant_tensor_alignment=64))
