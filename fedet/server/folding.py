"""The part of a round's mean that a simulation's worker can take over from the server.

A simulated round's updates are summed in groups of neighbours, and then the groups are summed. A
worker that trains a group's first clients may screen and sum their updates itself. It makes the
additions that the server would, in the same order, so no bit depends on whether it does.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from flwr.app import Message, RecordDict

from fedet.aliases import Tensors
from fedet.server.mean import Mean
from fedet.server.reply import Reply, Update
from fedet.server.screening import Screen
from fedet.wire import details, messages

GROUP = 8


class Folded(NamedTuple):
    """What the server still needs of a reply whose update is in a worker's sum.

    Attributes:
        fields: Those of its `Reply`, but for the request.
        size: The bytes that it would have taken.
        sums: On the first reply of that sum, the sum.
    """

    fields: dict[str, Any]
    size: int
    sums: Tensors


@dataclass(frozen=True)
class Fold:
    """Leave to sum the replies to one list of requests, with all that it takes.

    Attributes:
        timeout: A reply that took more simulated seconds than this does not count.
    """

    screen: Screen
    timeout: float

    def update(self, request: Message, folded: Folded) -> Update:
        reply = Reply(request=request, **folded.fields)
        return Update(reply, self.screen.starting_point(request), folded.sums, is_summed=True)


class PartialSum:
    """The sum of a group's first updates, on a worker."""

    def __init__(self, fold: Fold) -> None:
        self._screen, self._mean = fold.screen, Mean()
        self._is_open = True

    def add(self, request: Message, content: RecordDict) -> Folded | None:
        """None for a reply that the server must judge. It may yet use it, so the sum ends there."""
        if not self._is_open:
            return None
        try:
            update, size = self._screen.update(request, content), messages.size(content)
        except Exception:
            self._is_open = False
            return None
        sums = {} if self._mean.weight else self._mean.sums
        self._mean.add(update.after, update.reply.own_weight)
        fields = vars(update.reply)
        del fields["request"]
        fields["records"].pop(details.RECORD, None)  # It has been read.
        return Folded(fields, size, sums)
