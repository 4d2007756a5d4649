"""One stage of a round on the wire: requests out, and for each a reply or a failure back."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

from flwr.app import Message, RecordDict

from fedet.aliases import Stage
from fedet.errors import FedetError
from fedet.server.delivery import Delivery
from fedet.server.fleet import Channel
from fedet.server.folding import Fold
from fedet.server.history import Failure
from fedet.wire import messages
from fedet.wire.delivery import ProgramSender

T = TypeVar("T")


class Exchange:
    """Sends requests, sends the program after them where it is wanted, and counts the bytes.

    It keeps no reply, so that a caller who keeps none needs the memory of one.

    Args:
        deliveries: Those under way, by node, if the channel's requests outlast one exchange.
    """

    def __init__(
        self,
        channel: Channel,
        stage: Stage,
        program: ProgramSender,
        timeout: float,
        deliveries: dict[int, Delivery] | None = None,
    ) -> None:
        self._channel, self._program, self._timeout = channel, program, timeout
        self._stage = stage
        self._deliveries = {} if deliveries is None else deliveries
        self._failures: list[Failure] = []
        self._fold: Fold | None = None
        self.bytes_down = self.bytes_up = 0

    @property
    def failures(self) -> tuple[Failure, ...]:
        """The nodes that gave nothing usable, in order of id."""
        return tuple(sorted(self._failures, key=lambda failure: failure.client))

    def send(
        self, requests: Sequence[Message], timeout: float | None = None, *, fold: Fold | None = None
    ) -> None:
        """With `fold`, some of the replies may be received as updates that are already read."""
        self._fold = fold or self._fold
        contents = {id(request.content): request.content for request in requests}
        sizes = {key: messages.size(content) for key, content in contents.items()}
        self.bytes_down += sum(sizes[id(request.content)] for request in requests)
        if requests:
            self._channel.send(requests, timeout or self._timeout, fold)

    def receive(self, read: Callable[[Message, RecordDict], T]) -> Iterator[T | Failure]:
        """What `read` makes of each request and its reply, as they come.

        A reply that is missing, is an error, or makes `read` raise a `FedetError` is a `Failure`.
        """
        while (answer := self._channel.receive()) is not None:
            request, reply, folded = answer
            if folded is not None and self._fold is not None:
                self.bytes_up += folded.size
                yield cast(T, self._fold.update(request, folded))
                continue
            node = request.metadata.dst_node_id
            delivery = self._deliveries.pop(node, None)
            delivery = delivery or Delivery(request, self._program, self._timeout)
            if step := delivery.next(reply):
                self._deliveries[node] = delivery
                self.send([step[0]], step[1])
            else:
                yield self._read(delivery.request, delivery.outcome(reply), read)

    def _read(
        self, request: Message, reply: Message | None, read: Callable[[Message, RecordDict], T]
    ) -> T | Failure:
        try:
            if reply is None:
                raise FedetError("No reply came in time.")
            if reply.has_error():
                raise FedetError(reply.error.reason or f"Error code {reply.error.code}.")
            self.bytes_up += messages.size(reply.content)
            return read(request, reply.content)
        except FedetError as error:
            self._failures.append(
                Failure(request.metadata.dst_node_id, self._stage, str(error)[:2000])
            )
            return self._failures[-1]
