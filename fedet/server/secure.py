"""A round's training requests through SecAgg+: replies with no arrays, and one mean."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict

from fedet.aliases import Tensors
from fedet.errors import FedetError
from fedet.privacy.secagg import MaskedSum, SecAgg, check_step, secure_mean
from fedet.privacy.strong_masks import FORM, FORM_KEY, StrongSum
from fedet.server.exchange import Exchange
from fedet.server.history import Failure
from fedet.server.reply import Reply
from fedet.server.rules import NoUpdateError
from fedet.server.run import Run
from fedet.wire import legacy_form, messages
from fedet.wire.algorithm import UPLOAD_PREFIX
from fedet.wire.config import WEIGHT_KEY
from fedet.wire.flower import differential_privacy
from fedet.wire.flower import secaggplus_constants as constants
from fedet.wire.messages import COUNT


def train_securely(
    settings: SecAgg,
    run: Run,
    exchange: Exchange,
    requests: Sequence[Message],
    before: Tensors,
    number: int,
    at_threshold: Callable[[], None],
) -> tuple[list[Reply], Tensors]:
    """The replies in order of node id, and the weighted mean of their updates of `before`.

    Only the float entries and the algorithm's uploads are taken from the sum. Counters and
    frozen entries need not fit SecAgg+'s range, so their sums mean nothing.
    """
    originals = {request.metadata.dst_node_id: request for request in requests}
    replies: dict[int, Reply] = {}
    summed = run.plan.schema.floats
    taken = [name for name in before if name in summed or name.startswith(UPLOAD_PREFIX)]
    masks = _Masks(run, before, _range(settings, requests[0], [before[name] for name in taken]))

    def read(step: Message, content: RecordDict) -> Message:
        check_step(step.content, content)
        masks.note(step.metadata.dst_node_id, content)
        if messages.is_legacy(step.content):  # The one step that holds the model.
            request = originals[step.metadata.dst_node_id]
            if not messages.is_legacy(content):
                raise FedetError("The masked update is not the legacy reply that SecAgg+ needs.")
            reply = run.screen.reply(request, legacy_form.original_reply(request.content, content))
            weight = messages.read_config(request.content).get(WEIGHT_KEY)
            if weight not in (None, reply.metrics[COUNT]):
                raise FedetError(
                    f"The update has weight {reply.metrics[COUNT]}, but accounting needs all to "
                    f"have {weight}."
                )
            masks.add(reply, content)
            replies[reply.client] = reply
        return Message(content, reply_to=step)

    def send(steps: list[Message]) -> list[Message]:
        asked = {step.metadata.dst_node_id: step for step in steps}
        for node, step in asked.items():
            if messages.is_legacy(step.content):
                step.content.update(legacy_form.other_arrays(originals[node].content))
        masks.propose(asked)
        exchange.send([asked[node] for node in sorted(asked)])
        answers = [
            messages.error_reply(asked[a.client], a.reason) if isinstance(a, Failure) else a
            for a in exchange.receive(read)
        ]
        masks.release()
        return sorted(answers, key=lambda answer: answer.metadata.src_node_id)

    try:
        arrays = secure_mean(settings, requests, send, number, lambda: masks.strong, at_threshold)
        reason = f"too few of the {len(requests)} clients stayed to the end"
    except (KeyError, TypeError, ValueError) as error:
        arrays, reason = None, f"a client's keys or shares were malformed ({error!r})"
    if arrays is None:
        raise NoUpdateError(f"SecAgg+ gave no sum: {reason}.")
    mean = dict(zip(before, arrays, strict=True))
    return [replies[node] for node in sorted(replies)], before | {n: mean[n] for n in taken}


class _Masks:
    """Chooses a round's masks, and sums under them. The strong ones need every client to agree."""

    def __init__(self, run: Run, before: Tensors, largest: float) -> None:
        self._run, self._before, self._largest = run, before, largest
        self._able: set[int] = set()
        self._flowers: MaskedSum | None = None
        self.strong: StrongSum | None = None

    def propose(self, steps: dict[int, Message]) -> None:
        """Offer the strong masks in the first step, and settle the matter in the third."""
        records = [_record(step.content) for step in steps.values()]
        stage, terms = records[0][constants.Key.STAGE], dict[str, Any]()
        if stage == constants.Stage.SETUP:
            terms = {FORM_KEY: FORM}
        elif stage == constants.Stage.COLLECT_MASKED_VECTORS:
            if unable := steps.keys() - self._able:
                self._run.warnings.about_weak_masks(min(unable))
                self._flowers = MaskedSum(self._before)
            else:
                self.strong = StrongSum(self._before, len(steps), self._largest)
                terms = self.strong.terms
        for record in records:
            record.update(terms)

    def note(self, node: int, content: RecordDict) -> None:
        if _record(content).get(FORM_KEY) == FORM:
            self._able.add(node)

    def add(self, reply: Reply, content: RecordDict) -> None:
        if self._flowers is not None:
            self._flowers.add(content)
        elif self.strong is not None:
            record, key = _record(content), constants.Key.MASKED_PARAMETERS
            start = self._run.screen.starting_point(reply.request)
            self.strong.add(record[key], reply.metrics[COUNT], start)
            record[key] = []  # Flower's workflow keeps the reply.

    def release(self) -> None:
        if self._flowers is not None:
            self._flowers.release()


def _record(content: RecordDict) -> Any:
    return content[constants.RECORD_KEY_CONFIGS]


def _range(settings: SecAgg, request: Message, arrays: Sequence[np.ndarray]) -> float:
    """The bound on a client's weight times a value's change.

    Where ε is reported it follows the clipping norm, so that rounding is as nothing beside that.
    """
    config = messages.read_config(request.content)
    weight, norm = config.get(WEIGHT_KEY), config.get(differential_privacy.KEY_CLIPPING_NORM)
    if weight is None or norm is None:
        return settings.largest_product
    largest = max(float(np.abs(array).max(initial=0)) for array in arrays)
    float32_step = largest * float(np.finfo(np.float32).eps)
    return float(min(settings.largest_product, 2 * weight * (norm + float32_step)))
