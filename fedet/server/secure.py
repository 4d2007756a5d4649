"""A round's training requests through SecAgg+: replies with no arrays, and one mean."""

from collections.abc import Sequence

from flwr.app import Message, RecordDict

from fedet.aliases import Tensors
from fedet.errors import FedetError
from fedet.privacy.secagg import MaskedSum, SecAgg, check_step, secure_mean
from fedet.server.aggregation import NoUpdateError
from fedet.server.exchange import Exchange
from fedet.server.history import Failure
from fedet.server.reply import Reply
from fedet.server.screening import Screen
from fedet.wire import legacy_form, messages
from fedet.wire.algorithm import UPLOAD_PREFIX
from fedet.wire.config import WEIGHT_KEY
from fedet.wire.messages import COUNT


def train_securely(
    settings: SecAgg,
    exchange: Exchange,
    screen: Screen,
    requests: Sequence[Message],
    before: Tensors,
    summed: Sequence[str],
    number: int,
) -> tuple[list[Reply], Tensors]:
    """The replies in order of node id, and the weighted mean of their updates of `before`.

    Only the entries `summed` and the algorithm's uploads are taken from the sum. Counters and
    frozen entries need not fit SecAgg+'s range, so their sums mean nothing.
    """
    originals = {request.metadata.dst_node_id: request for request in requests}
    replies: dict[int, Reply] = {}
    total = MaskedSum(before)

    def read(step: Message, content: RecordDict) -> Message:
        check_step(step.content, content)
        if messages.is_legacy(step.content):  # The one step that holds the model.
            request = originals[step.metadata.dst_node_id]
            if not messages.is_legacy(content):
                raise FedetError("The masked update is not the legacy reply that SecAgg+ needs.")
            reply = screen.reply(request, legacy_form.original_reply(request.content, content))
            weight = messages.read_config(request.content).get(WEIGHT_KEY)
            if weight not in (None, reply.metrics[COUNT]):
                raise FedetError(
                    f"The update has weight {reply.metrics[COUNT]}, but accounting needs all to "
                    f"have {weight}."
                )
            total.add(content)
            replies[reply.client] = reply
        return Message(content, reply_to=step)

    def send(steps: list[Message]) -> list[Message]:
        asked = {step.metadata.dst_node_id: step for step in steps}
        for node, step in asked.items():
            if messages.is_legacy(step.content):
                step.content.update(legacy_form.other_arrays(originals[node].content))
        exchange.send([asked[node] for node in sorted(asked)])
        answers = [
            messages.error_reply(asked[a.client], a.reason) if isinstance(a, Failure) else a
            for a in exchange.receive(read)
        ]
        total.release()
        return sorted(answers, key=lambda answer: answer.metadata.src_node_id)

    try:
        arrays = secure_mean(settings, requests, send, number)
        reason = f"too few of the {len(requests)} clients stayed to the end"
    except (KeyError, TypeError, ValueError) as error:
        arrays, reason = None, f"a client's keys or shares were malformed ({error!r})"
    if arrays is None:
        raise NoUpdateError(f"SecAgg+ gave no sum: {reason}.")
    mean = dict(zip(before, arrays, strict=True))
    taken = [name for name in before if name in summed or name.startswith(UPLOAD_PREFIX)]
    return [replies[node] for node in sorted(replies)], before | {n: mean[n] for n in taken}
