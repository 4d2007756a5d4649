"""The last part of a step: moving the weights by their gradients."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from fedet import optim
from fedet.aliases import Tensors
from fedet.errors import ConfigError
from fedet.optim.optimizers import SGD, Adam
from fedet.program import manifest
from fedet.runtime import bindings
from fedet.runtime.session import Session

Descent = Callable[[Tensors, optim.Step], None]
"""Takes a step. It may overwrite the gradients."""
Slots = dict[str, tuple[np.ndarray, ...]]
_KEPT_BYTES = 2**19
"""A state this small is kept for the next fit, since passing it anew can take as long as a step."""
_FREED_BYTES = 2**24
"""A state this large is worth the extra call that frees it at the end of a fit."""


def descent(
    session: Session, names: Sequence[str], optimizer: optim.Optimizer, kept: Tensors | None = None
) -> Descent:
    """How ``optimizer`` moves the parameters ``names``, from a fresh state or in the ``kept`` one.

    Where torch is present, SGD is ExecuTorch's native one. Otherwise the program takes the step
    itself, unless it has no method for this optimiser or some of its parameters must stay still.
    """
    if isinstance(optimizer, SGD) and not optimizer.momentum and not kept:
        kept = None  # It has no state.
    if isinstance(optimizer, SGD) and not bindings.is_lean() and kept is None:
        return _native(session, names, optimizer)
    moves_all = len(names) + len(session.manifest.unused) == len(session.manifest.parameters)
    slots = None if kept is None else _slots(session, names, optimizer, kept)

    def subtract(updates: Tensors) -> None:
        for name, update in updates.items():
            session.state[name] -= update

    if isinstance(optimizer, SGD | Adam) and session.has_optimizers and moves_all:
        descend = _in_program(session, optimizer, slots)
    else:
        descend = _in_numpy(session, optimizer, subtract, slots)

    def go_on(gradients: Tensors, step: optim.Step) -> None:
        assert kept is not None
        descend(gradients, dataclasses.replace(step, number=int(kept["step"])))
        kept["step"] += 1

    return descend if kept is None else go_on


def _slots(
    session: Session, names: Sequence[str], optimizer: optim.Optimizer, kept: Tensors
) -> Slots:
    """Each parameter's tensors of ``kept``, which has them under the names of ``torch.optim``."""
    if not isinstance(optimizer, SGD | Adam):
        raise ConfigError("optimizer_state is for SGD, Adam and AdamW. Leave it out.")
    kinds = ("momentum_buffer",) if isinstance(optimizer, SGD) else ("exp_avg", "exp_avg_sq")
    fresh = {f"{kind}/{n}": _aligned_zeros(session.state[n]) for kind in kinds for n in names}
    fresh["step"] = np.zeros((), np.int64)
    if kept and {n: a.shape for n, a in kept.items()} != {n: a.shape for n, a in fresh.items()}:
        raise ConfigError(
            "optimizer_state is that of another optimiser, or of other parameters than those that "
            "train now. Begin with an empty dict."
        )
    for name, array in kept.items():
        fresh[name][...] = array
    kept.update(fresh)
    return {name: tuple(kept[f"{kind}/{name}"] for kind in kinds) for name in names}


def _native(session: Session, names: Sequence[str], optimizer: SGD) -> Descent:
    """ExecuTorch's SGD cannot change its rate, and a new one would lose the velocity.

    So under a schedule NumPy works out the step, and a native SGD with a rate of 1 takes it.
    """
    from fedet.runtime.training_module import native_sgd

    if optimizer.schedule == optim.constant_schedule():
        move = native_sgd(session.module, names, optimizer)
        return lambda gradients, _: move(gradients)
    plain = SGD(lr=1, momentum=0, dampening=0, weight_decay=0, nesterov=False)
    return _in_numpy(session, optimizer, native_sgd(session.module, names, plain))


def _in_numpy(
    session: Session,
    optimizer: optim.Optimizer,
    subtract: Callable[[Tensors], None],
    slots: Slots | None = None,
) -> Descent:
    checked = optim.chain(optimizer)
    state = checked.init(session.weights) if slots is None else [slots]
    return lambda gradients, step: subtract(checked.update(gradients, state, step))


def _in_program(session: Session, optimizer: SGD | Adam, slots: Slots | None) -> Descent:
    known, own = {"step": 0, **vars(optimizer)}, session.gradients()
    if isinstance(optimizer, Adam):
        method, like = manifest.ADAM, [*own.values()] * 2
        known["beta1"], known["beta2"] = optimizer.betas
    else:
        method, like = manifest.SGD, [*own.values()]
    settings = np.array([known[name] for name in manifest.SETTINGS[method]], np.float64)
    key: object = object()
    size = sum(tensor.nbytes for tensor in like)
    if slots is not None:
        kinds = range(len(like) // len(own))
        state = [slots[n][k] if n in slots else _aligned_zeros(own[n]) for k in kinds for n in own]
    elif state := session.optimizer_states.get(method, []):
        key = state
        for tensor in state:
            tensor.fill(0)
    elif size <= _KEPT_BYTES:
        key = state = session.optimizer_states[method] = [*map(_aligned_zeros, like)]
    elif isinstance(optimizer, SGD) and not optimizer.momentum:
        state = like  # Any tensors will do, since it reads no velocity.
    else:
        state = [*map(_aligned_zeros, like)]

    def tensors() -> list[np.ndarray]:
        return [*(session.state[name] for name in own), *own.values(), *state]

    def descend(gradients: Tensors, step: optim.Step) -> None:
        for name, gradient in gradients.items():
            if gradient is not own[name]:
                own[name][...] = gradient
        settings[0], settings[1] = step.number + 1, step.lr
        session.run(method, [settings], tensors, key)
        if (
            size > _FREED_BYTES
            and step.number + 1 == step.total
            and not slots
            and state is not like
        ):
            # ExecuTorch holds a method's inputs until its next call. The gradients are spent.
            session.run(method, [settings, *own.values(), *own.values(), *like])

    return descend


def _aligned_zeros(like: np.ndarray) -> np.ndarray:
    """Zeros that start at a cache line, so that no vector of them straddles two."""
    memory = np.zeros(like.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
