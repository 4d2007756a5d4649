"""One stage of a round on the wire: requests out, screened replies back."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedet.aliases import Tensors
from fedet.errors import ConfigError, FedetError
from fedet.privacy.secagg import SecAgg, check_step, secure_mean
from fedet.server.history import Failure, Stage
from fedet.server.screening import Report, odd_metrics, read_report, read_update
from fedet.wire import Layout, messages
from fedet.wire.arrays import listing, to_local_record, to_record
from fedet.wire.config import COMPRESSION_KEY, WEIGHT_KEY
from fedet.wire.delivery import Courier, wants_program
from fedet.wire.messages import COUNT

Check = Callable[[Message, RecordDict], None]


class Exchange:
    """Sends one stage's requests, and keeps what came of each.

    Everything is in order of node id, so no result depends on which reply came first.

    Attributes:
        size: How many nodes are asked.
        reports: The usable replies, by node.
        failures: The nodes that gave none, and why.
    """

    def __init__(
        self,
        grid: Grid,
        stage: Stage,
        requests: Sequence[Message],
        *,
        names: Sequence[str],
        courier: Courier,
        layout: Layout,
        weight_key: str,
        timeout: float | None,
    ) -> None:
        self._grid, self._stage, self._timeout = grid, stage, timeout
        self._names, self._courier = names, courier
        self._layout, self._weight_key = layout, weight_key
        self._requests = {r.metadata.dst_node_id: r for r in sorted(requests, key=_node)}
        self._sent: dict[int, Tensors] = {}
        self.size = len(self._requests)
        self.reports: dict[int, Report] = {}
        self.failures: list[Failure] = []
        self.notes: list[str] = []
        self.bytes_down = self.bytes_up = 0

    def sent(self, node: int) -> Tensors:
        """The arrays that `node` was sent."""
        content = self._requests[node].content
        if id(content) not in self._sent:
            self._sent[id(content)] = messages.read_arrays(content, self._names)
        return self._sent[id(content)]

    def run(self) -> None:
        """Send the requests as they are."""

        def check(request: Message, reply: RecordDict) -> None:
            report = self._read(request, reply)
            if self._stage == "train":
                asked = COMPRESSION_KEY in messages.read_config(request.content)
                report.arrays = read_update(self.sent(_node(request)), reply, compressed=asked)
            self.reports[_node(request)] = report

        self._send(list(self._requests.values()), check)

    def run_securely(self, settings: SecAgg, number: int) -> None:
        """Send the requests through SecAgg+. Each report then holds the mean of all updates."""

        def check(request: Message, reply: RecordDict) -> None:
            check_step(request.content, reply)
            if request.content.array_records:
                report = self._read(request, reply)
                weight = messages.read_config(request.content).get(WEIGHT_KEY)
                if weight not in (None, report.metrics[COUNT]):
                    raise FedetError(
                        f"The update has weight {report.metrics[COUNT]}, but accounting needs "
                        f"all to have {weight}."
                    )
                self.reports[_node(request)] = report

        requests = list(self._requests.values())
        try:
            mean = secure_mean(settings, requests, lambda step: self._send(step, check), number)
            reason = f"too few of the {len(requests)} clients stayed to the end"
        except (KeyError, TypeError, ValueError) as error:
            mean, reason = None, f"a client's keys or shares were malformed ({error!r})"
        if mean is None:
            self.discard(f"SecAgg+ gave no sum: {reason}.")
            return
        for node, report in self.reports.items():
            sent = self.sent(node)
            summed = dict(zip(sent, mean.values(), strict=True))
            # Counters and frozen entries need not fit SecAgg+'s range, so their sums mean nothing.
            report.arrays = sent | {n: summed[n] for n in self._layout.floats if n in summed}

    def discard(self, reason: str) -> None:
        """Give up on all the replies."""
        self.notes.append(reason)
        self.reports.clear()

    def stop_notes(self) -> list[str]:
        """A line for each of the commonest reasons for which clients cut their training short."""
        reasons = Counter(r.stop_reason for r in self.reports.values() if r.stop_reason)
        return [f"{n} client(s) stopped early: {reason}." for reason, n in reasons.most_common(3)]

    def replies(self, *, equal_weights: bool = False, stock: bool = False) -> list[Message]:
        """A reply to each request for the strategy: a clean one, or an error.

        A `stock` strategy never sends a reply's arrays on, so they need not be Flower's own class.
        """
        pack = to_local_record if stock else to_record
        legacy = any(messages.is_legacy(r.content) for r in self._requests.values())
        odd = odd_metrics([report.metrics for report in self.reports.values()], legacy=legacy)
        if odd:
            self.notes.append(
                f"The strategy was not given the metrics {sorted(odd)}, because the clients do "
                "not all report them alike."
            )
        reasons = {failure.client: failure.reason for failure in self.failures}
        replies = []
        for node, request in self._requests.items():
            if (report := self.reports.get(node)) is None:
                replies.append(messages.error_reply(request, reasons.get(node, "No update.")))
                continue
            metrics = {key: value for key, value in report.metrics.items() if key not in odd}
            count = 1 if equal_weights else metrics[COUNT]
            metrics[self._weight_key] = 1 if equal_weights else report.weight or count
            del metrics[COUNT]
            content = messages.make_reply(request.content, report.arrays, count, metrics, pack)
            replies.append(Message(content, reply_to=request))
        return replies

    def _read(self, request: Message, reply: RecordDict) -> Report:
        digest = self._courier.digest
        report = read_report(request.content, reply, digest=digest, weight_key=self._weight_key)
        if report.personal is not None and (lost := self._layout.personal - set(report.personal)):
            raise ConfigError(
                f"The server takes {listing(sorted(lost))} to be personal, but the client does not "
                "keep them. Give both the same personal= patterns."
            )
        return report

    def _transmit(self, requests: list[Message]) -> Iterable[Message]:
        if not requests:
            return []
        contents = {id(request.content): request.content for request in requests}
        sizes = {key: messages.size(content) for key, content in contents.items()}
        self.bytes_down += sum(sizes[id(request.content)] for request in requests)
        # A simulated grid lets the screening overlap with the work of the other clients.
        send = getattr(self._grid, "stream", self._grid.send_and_receive)
        return send(requests, timeout=self._timeout)

    def _send(self, requests: list[Message], check: Check) -> list[Message]:
        """One reply for each request. A missing or refused one becomes an error."""
        asked = {_node(request): request for request in sorted(requests, key=_node)}
        replies: dict[int, Message] = {}
        lacking = []
        for reply in self._transmit(list(asked.values())):
            if (node := reply.metadata.src_node_id) not in asked or node in replies:
                continue
            if wants_program(reply):
                lacking.append(asked[node])
            else:
                replies[node] = self._screen(asked[node], reply, check)
        for reply in self._transmit(self._courier.with_program(sorted(lacking, key=_node))):
            if (node := reply.metadata.src_node_id) in asked:
                replies[node] = self._screen(asked[node], reply, check)
        for node, request in asked.items():
            if node not in replies:
                replies[node] = messages.error_reply(request, "No reply came in time.")
            if replies[node].has_error():
                reason = str(replies[node].error.reason)[:2000]
                self.failures.append(Failure(node, self._stage, reason))
        self.reports = dict(sorted(self.reports.items()))
        return [replies[node] for node in asked]

    def _screen(self, request: Message, reply: Message, check: Check) -> Message:
        try:
            if reply.has_error():
                raise FedetError(reply.error.reason or f"Error code {reply.error.code}.")
            self.bytes_up += messages.size(reply.content)
            check(request, reply.content)
        except FedetError as error:
            return messages.error_reply(request, str(error))
        return reply


def _node(request: Message) -> int:
    return request.metadata.dst_node_id
