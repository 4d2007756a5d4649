"""A manifest for a training method that ExecuTorch's own recipe made."""

from fedet.data.batch import InputSpec
from fedet.errors import ProgramError
from fedet.program import manifest as m
from fedet.program.methods import Method, Slot, TensorInfo


def describe(name: str, methods: dict[str, Method]) -> m.Manifest:
    state = _parameters(name, methods)
    inputs = _tensors(methods[name].inputs, f"The inputs of method {name!r}")
    dynamic = [info for info in inputs if info.dynamic]
    batch_size = next((info.shape[0] for info in dynamic or inputs if info.shape), 1)
    specs = tuple(
        InputSpec(
            f"input{i}",
            info.shape,
            info.dtype,
            batched=info.shape[:1] == (batch_size,) and info.dynamic == bool(dynamic),
        )
        for i, info in enumerate(inputs)
    )
    return m.Manifest(
        method=name,
        batch_size=batch_size,
        inputs=specs,
        state=state,
        state_dict=tuple(m.StateEntry(s.name, s.shape, s.dtype, s.name) for s in state),
        min_rows=1 if dynamic else batch_size,
        min_eval_rows=1 if dynamic else batch_size,
    )


def _tensors(slots: tuple[Slot, ...], what: str) -> list[TensorInfo]:
    tensors = [slot for slot in slots if isinstance(slot, TensorInfo) and slot.contiguous]
    if len(tensors) != len(slots) or any(t.dtype in ("unknown", "bfloat16") for t in tensors):
        raise ProgramError(
            f"{what} must all be contiguous tensors of a NumPy dtype. Export with fedet.export."
        )
    return tensors


def _parameters(name: str, methods: dict[str, Method]) -> tuple[m.TensorSpec, ...]:
    first, second, names = (
        methods[prefix + name].outputs if prefix + name in methods else ()
        for prefix in (m.GRADIENTS_INDEX, m.PARAMETERS_INDEX, m.PARAMETER_NAMES)
    )
    if not (first and second and isinstance(first[0], int) and isinstance(second[0], int)):
        raise ProgramError(f"Method {name!r} does not say where its gradients are. Export again.")
    outputs = _tensors(methods[name].outputs[first[0] :], f"The parameters of method {name!r}")
    gradients, parameters = outputs[: second[0] - first[0]], outputs[second[0] - first[0] :]
    if not (
        0 < len(set(names)) == len(names) == len(parameters)
        and [g.shape for g in gradients] == [p.shape for p in parameters]
        and all(p.stored for p in parameters)
    ):
        raise ProgramError(
            f"The gradients of method {name!r} do not line up with its parameters. ExecuTorch's "
            "recipe does this to a model that updates a buffer. Export it with fedet.export."
        )
    for fqn, gradient, parameter in zip(names, gradients, parameters, strict=True):
        if {gradient.dtype, parameter.dtype} != {"float32"}:
            raise ProgramError(
                f"Parameter {fqn} is {parameter.dtype}, and the native SGD only handles float32. "
                "Export model.float()."
            )
    pairs = zip(names, parameters, strict=True)
    return tuple(m.TensorSpec(str(fqn), p.shape, p.dtype, True) for fqn, p in pairs)
