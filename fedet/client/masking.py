"""The client's side of SecAgg+: Flower's mod, with the checks and the masks that it lacks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Context, Message
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters

from fedet._version import __version__
from fedet.client.gate import Masks
from fedet.errors import ConfigError, NonFiniteError
from fedet.privacy import masks
from fedet.privacy.masks import Masked
from fedet.wire import flower, messages
from fedet.wire.protocol import EVAL_LOSS, TRAIN_LOSS, Details, Reply, Request

Work = Callable[[Request], tuple[Request, Reply]]

_Key, _Step = flower.secaggplus_constants.Key, flower.secaggplus_constants.Stage


def is_first(step: Mapping[str, Any]) -> bool:
    return bool(step.get(_Key.STAGE) == _Step.SETUP)


def masks_of(step: Mapping[str, Any]) -> Masks:
    """The masks that a first step offers, or that a third step uses."""
    return "strong" if step.get(masks.FORM_KEY) == masks.FORM else "flower"


def answer_step(asked: Request, context: Context, work: Work) -> Reply:
    """Answer one SecAgg+ step. In the third, `work` is called with the strategy's request.

    The server cannot screen a masked update, so `work` must raise for a bad one. This client then
    counts as a dropout, and the sum of the others is still right.
    """
    _check_step(step := asked.secagg or {})
    is_strong = masks_of(step) == "strong"
    added: dict[str, Any] = {masks.FORM_KEY: masks.FORM} if is_strong and is_first(step) else {}
    reply = Reply(details=Details(version=__version__))

    def masked(message: Message, _: Context) -> Message:
        nonlocal reply
        request, reply = work(replace(asked, secagg=None))
        assert reply.details is not None
        weight = request.terms.weight or reply.details.weight or reply.count
        state = context.state[flower.secaggplus_constants.RECORD_KEY_STATE]
        arrays, count = [], 1
        if is_strong:  # Flower's mod is left with nothing to mask, and its result is replaced.
            update = _with_strong_masks(request, reply, weight, step, state)
            added[_Key.MASKED_PARAMETERS] = update.to_bytes()
            added[masks.FIGURES_KEY] = list(update.figures)
            # That of a score is the sum of the class weights, which tells of the labels.
            shown = float(weight) if request.stage == "train" else None
            sums = {name: part.holding(None) for name, part in reply.sums.items()} or None
            details = reply.details.model_copy(update={"weight": shown, "sums": sums})
            reply = replace(reply, metrics={}, details=details)
        else:  # Flower quantises in the dtype that it is given, and float32 has too few bits.
            arrays = [array.astype(np.float64) for array in reply.arrays.values()]
            count = round(weight)
            assert reply.details is not None
            if count != weight:
                raise ConfigError(
                    f"client.weight is {weight:g}, but Flower's masks take only whole weights.",
                    code="range",
                )
            _check_range(max(np.abs(a).max(initial=0) for a in arrays), count, state)
            if request.terms.version:
                reply.details = reply.details.model_copy(update={"weight": float(count)})
            else:  # Another server goes by the count alone.
                reply.count = count
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), count, {})
        answer = flower.recorddict_compat.fitres_to_recorddict(result, keep_input=False)
        return Message(answer, reply_to=message)

    # The mod lets any type of message but "train" pass.
    message = messages.as_message(Request(secagg=step), context.node_id)
    answer = secaggplus_mod(message, context, masked).content[messages.SECAGG]
    return replace(reply, arrays={}, secagg={**answer, **added})


def _with_strong_masks(
    request: Request, reply: Reply, weight: float, step: Mapping[str, Any], state: Mapping[str, Any]
) -> Masked:
    """The update, and each metric as its weight and its weighted value, under all the masks."""
    is_training = request.stage == "train"
    figures = {TRAIN_LOSS if is_training else EVAL_LOSS: np.zeros(2)}
    for name, value in reply.metrics.items():
        if not isinstance(value, int | float) or name in reply.sums:
            continue
        share = weight if is_training or name == EVAL_LOSS else reply.count
        is_defined = math.isfinite(value) and abs(share * value) < masks.LARGEST_FIGURE
        if not is_defined and name in (TRAIN_LOSS, EVAL_LOSS):
            raise NonFiniteError(f"The reply's {name} is {value}.")
        figures[name] = np.array([share, share * value]) if is_defined else np.zeros(2)
    figures |= {part.figure(name): part.values.array() for name, part in reply.sums.items()}
    before = request.before if is_training else {}
    largest, top = step[masks.RANGE_KEY], step[masks.LEVELS_KEY]
    update = Masked.of(before, reply.arrays, weight, figures, largest=largest, top=top)
    # Flower stores a dict as two lists, and each client has two public keys.
    public = dict(zip(state["public_keys_dict:K"], state["public_keys_dict:V"][::2], strict=True))
    neighbours = {node: public[node] for node in step[_Key.SOURCE_LIST]}
    update.add_mask(state["rd_seed"], negative=False)
    for other, secret in flower.shared_secrets(state["sk1"], neighbours).items():
        update.add_mask(secret, negative=state["nid"] < other)  # The other adds its negative.
    return update


def _check_step(step: Mapping[str, Any]) -> None:
    stage = step.get(_Key.STAGE)
    if stage == _Step.SETUP:
        if step[_Key.THRESHOLD] < 2:
            raise ConfigError(
                f"The SecAgg+ threshold is {step[_Key.THRESHOLD]}, which would let the server "
                "unmask this client alone. Use a threshold of 2 or more."
            )
        levels, modulus = step[_Key.TARGET_RANGE], step[_Key.MOD_RANGE]
        if levels >= 2**31 or levels * step[_Key.SAMPLE_NUMBER] >= modulus:
            raise ConfigError(
                f"A SecAgg+ sum of {step[_Key.SAMPLE_NUMBER]} clients with {levels} levels would "
                f"overflow (the modulus is {modulus}). Lower the workflow's quantization_range."
            )
    elif stage == _Step.COLLECT_MASKED_VECTORS:
        sources = step.get(_Key.SOURCE_LIST, [])
        if len(set(sources)) < len(sources):
            raise ConfigError("The server names a neighbour twice, so there may be too few masks.")
    elif stage == _Step.UNMASK:
        both = set(step[_Key.ACTIVE_NODE_ID_LIST]) & set(step[_Key.DEAD_NODE_ID_LIST])
        if both:
            raise ConfigError(
                f"The server asks for both secrets of the nodes {sorted(both)}, which would "
                "unmask their updates. A node is either active or dead."
            )


def _check_range(largest: float, count: int, terms: Mapping[str, Any]) -> None:
    """Flower's own masks would silently clip what does not fit."""
    share = count / terms["max_weight"]
    if largest * share > terms["clipping_range"]:
        raise ConfigError(
            f"SecAgg+ would clip this update: {count} examples times its largest value is above "
            f"{terms['clipping_range'] * terms['max_weight']:g}. Raise max_value or max_examples "
            "of fedet.SecAgg (clipping_range or max_weight of Flower's workflow).",
            code="range",
        )
    weight = round(share * terms["target_range"])
    if not 0 < weight * terms["sample_num"] < terms["mod_range"]:
        raise ConfigError(
            f"SecAgg+ cannot represent a weight of {count} examples when max_weight is "
            f"{terms['max_weight']:g}. Set it near the size of the largest client.",
            code="range",
        )
