"""The client's side of SecAgg+: Flower's mod, with the checks that it lacks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.client.mod import secaggplus_mod

from fedet.aliases import Tensors
from fedet.errors import ConfigError, DataError
from fedet.privacy import strong_masks
from fedet.wire import legacy_form, messages
from fedet.wire.config import WEIGHT_KEY
from fedet.wire.flower import secaggplus_constants as constants

Train = Callable[[Message], tuple[Tensors, RecordDict, Tensors]]


def is_secure(message: Message) -> bool:
    """Whether `message` is a step of the SecAgg+ protocol."""
    return constants.RECORD_KEY_CONFIGS in message.content


def is_first_step(message: Message) -> bool:
    step: Any = message.content.config_records.get(constants.RECORD_KEY_CONFIGS, {})
    return bool(step.get(constants.Key.STAGE) == constants.Stage.SETUP)


def is_strong(message: Message) -> bool:
    """Whether a first step offers the strong masks, or a third step uses them."""
    if not is_secure(message):
        return False
    step: Any = message.content.config_records.get(constants.RECORD_KEY_CONFIGS, {})
    return bool(step.get(strong_masks.FORM_KEY) == strong_masks.FORM)


def answer_masked(message: Message, context: Context, train: Train) -> Message:
    """Answer one SecAgg+ step. In the third, `train` is called with the strategy's request.

    `train` returns the arrays that it started from, its reply, and the arrays that it ended with.
    The server cannot screen a masked update, so `train` must raise for a bad one. This client then
    counts as a dropout, and the sum of the others is still right.
    """
    record = message.content.config_records[constants.RECORD_KEY_CONFIGS]
    _check_terms(record)
    strong, added = is_strong(message), dict[str, Any]()
    if strong and is_first_step(message):
        added[strong_masks.FORM_KEY] = strong_masks.FORM

    def fit(step: Message, context: Context) -> Message:
        if not messages.is_legacy(step.content):
            raise ConfigError("SecAgg+ carries only legacy requests, and this one is not.")
        weight = messages.read_config(step.content).get(WEIGHT_KEY)
        step.content = legacy_form.original_request(step.content)
        before, content, update = train(step)
        content = legacy_form.as_fitres(content)
        count = messages.read_metrics(content)[messages.COUNT]
        if count < 1:
            raise DataError(f"The update reports {count} examples, so there is nothing to send.")
        if weight is not None:
            count = weight
            _hide_count(content, weight)
        terms = context.state.config_records[constants.RECORD_KEY_STATE]
        if strong:  # Flower's mod is left with nothing to mask, and its result is replaced.
            data = strong_masks.masked(before, update, count, record, terms)
            added[constants.Key.MASKED_PARAMETERS], update = [data], {}
        else:
            largest = max(float(np.abs(array).max(initial=0)) for array in update.values())
            _check_range(largest, count, terms)
        # Flower quantises in the dtype that it is given, and float32 has too few bits.
        messages.write_arrays(content, {k: v.astype(np.float64) for k, v in update.items()})
        return Message(content, reply_to=step)

    reply = secaggplus_mod(message, context, fit)
    reply.content.config_records[constants.RECORD_KEY_CONFIGS].update(added)
    return reply


def _hide_count(reply: RecordDict, weight: int) -> None:
    messages.write_count(reply, weight)
    for record in messages.records(reply, MetricRecord).values():
        if messages.COUNT in record:
            record[messages.COUNT] = weight


def _check_terms(step: Mapping[str, Any]) -> None:
    key, stage = constants.Key, step.get(constants.Key.STAGE)
    if stage == constants.Stage.SETUP:
        if step[key.THRESHOLD] < 2:
            raise ConfigError(
                f"The SecAgg+ threshold is {step[key.THRESHOLD]}, which would let the server "
                "unmask this client alone. Use a threshold of 2 or more."
            )
        levels, modulus = step[key.TARGET_RANGE], step[key.MOD_RANGE]
        if levels >= 2**31 or levels * step[key.SAMPLE_NUMBER] >= modulus:
            raise ConfigError(
                f"A SecAgg+ sum of {step[key.SAMPLE_NUMBER]} clients with {levels} levels would "
                f"overflow (the modulus is {modulus}). Lower the workflow's quantization_range."
            )
    elif stage == constants.Stage.COLLECT_MASKED_VECTORS:
        sources = step.get(key.SOURCE_LIST, [])
        if len(set(sources)) < len(sources):
            raise ConfigError("The server names a neighbour twice, so there may be too few masks.")
    elif stage == constants.Stage.UNMASK:
        both = set(step[key.ACTIVE_NODE_ID_LIST]) & set(step[key.DEAD_NODE_ID_LIST])
        if both:
            raise ConfigError(
                f"The server asks for both secrets of the nodes {sorted(both)}, which would "
                "unmask their updates. A node is either active or dead."
            )


def _check_range(largest: float, count: int, terms: Mapping[str, Any]) -> None:
    share = count / terms["max_weight"]
    if largest * share > terms["clipping_range"]:
        raise ConfigError(
            f"SecAgg+ would clip this update: {count} examples times its largest value is above "
            f"{terms['clipping_range'] * terms['max_weight']:g}. Raise max_value or max_examples "
            "of fedet.SecAgg (clipping_range or max_weight of Flower's workflow)."
        )
    weight = round(share * terms["target_range"])
    if not 0 < weight * terms["sample_num"] < terms["mod_range"]:
        raise ConfigError(
            f"SecAgg+ cannot represent a weight of {count} examples when max_weight is "
            f"{terms['max_weight']:g}. Set it near the size of the largest client."
        )
