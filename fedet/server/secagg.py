"""The server's side of SecAgg+ (Bell et al., 2020), in the four steps of Flower's protocol."""

import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import StateError
from fedet.privacy import masks
from fedet.privacy.secagg import FLOWER_LEVELS, FLOWER_MODULUS, SecAgg
from fedet.server.exchange import Exchange
from fedet.server.masked_sums import FlowerSum, StrongSum
from fedet.server.plan import Plan
from fedet.server.rules import NoUpdateError
from fedet.server.screening import Screen, require_version
from fedet.wire import flower
from fedet.wire.protocol import UPLOAD_PREFIX, Envelope, Reply, Request

_Key, _Step = flower.secaggplus_constants.Key, flower.secaggplus_constants.Stage
_ANSWERS = {
    _Step.SETUP: {_Key.PUBLIC_KEY_1, _Key.PUBLIC_KEY_2},
    _Step.SHARE_KEYS: {_Key.DESTINATION_LIST, _Key.CIPHERTEXT_LIST},
    _Step.COLLECT_MASKED_VECTORS: {_Key.MASKED_PARAMETERS},
    _Step.UNMASK: {_Key.NODE_ID_LIST, _Key.SHARE_LIST},
}


class SecureSum:
    """One stage of a round, of which the server learns only the weighted mean.

    Args:
        enough: The replies to a step after which the others have only a little more time.
    """

    def __init__(
        self,
        plan: Plan,
        exchange: Exchange,
        screen: Screen,
        requests: Mapping[int, Request],
        enough: int = 0,
    ) -> None:
        assert plan.options.secagg is not None
        self._plan, self._settings = plan, plan.options.secagg
        self._exchange, self._screen = exchange, screen
        self._requests, self._enough = requests, enough
        self._neighbours: dict[int, set[int]] = {}  # Each client is among its own.
        self._threshold = self._margin = 0
        self._is_fedet: set[int] = set()
        # The masks are Flower's only where no client can make fedet's, or the settings say so.
        self._is_strong = not self._settings.flower_masks
        self._was_close = False  # Whether one client more or fewer could have decided on a sum.

    def updates(self) -> list[Reply]:
        """The replies to a request to train, each with the mean update."""
        dp, schema, first = self._plan.dp, self._plan.schema, next(iter(self._requests.values()))
        before, clipping = first.before, dp and dp.clipping(first.arrays, schema.statistics)
        try:
            reach = clipping.reach(before) if clipping else None
            replies = self.replies(before, _largest_product(self._settings, first, reach))
        finally:
            self._screen.has_strong_masks = self._is_strong
            if dp and self._was_close and (note := dp.expose_draw()):
                self._exchange.tally.notes.append(note)
        # Counters and frozen entries need not fit SecAgg+'s range, so their sums mean nothing.
        summed = [n for n in before if n in schema.floats or n.startswith(UPLOAD_PREFIX)]
        mean = before | {name: replies[0].arrays[name] for name in summed}
        weight = np.mean([reply.weight for reply in replies]).item()
        error = self._settings.error_bound(weight, len(replies))
        if clipping and not clipping.holds(schema.independent(before), mean, error):
            raise NoUpdateError(
                f"the mean update is beyond the clipping norm of {clipping.norm:g}, so a client "
                "did not clip. Give the clients that are not fedet's Flower's clipping mod."
            )
        return [replace(reply, arrays=mean) for reply in replies]

    def replies(self, before: Tensors, largest: float, *, of_all: bool = False) -> list[Reply]:
        """The replies in order of node id, each with the mean for its arrays and its metrics.

        Args:
            largest: The bound on a client's weight times a value's change.
            of_all: Unmask nothing unless all reply. Beside an earlier sum of the same work, one
                that lacks a client would show that client's part.
        """
        try:
            keys = self._set_up(list(self._requests))
            inboxes = self._share_keys(keys)
            total = (StrongSum if self._is_strong else FlowerSum)(
                before, len(inboxes), largest, self._settings
            )
            replies = self._collect(inboxes, total)
            if of_all and len(replies) < len(self._requests):
                raise NoUpdateError("not all the clients replied again.")
            self._unmask(set(replies), keys, total)
            arrays, metrics = total.mean()
        except (KeyError, TypeError, ValueError) as error:
            reason = f"a client's keys or shares were malformed ({error!r})"
            raise NoUpdateError(f"SecAgg+ gave no sum: {reason}.") from error
        for reply in replies.values():
            reply.arrays, reply.metrics = arrays, reply.metrics | metrics
            for name, part in reply.sums.items():
                reply.sums[name] = part.holding(total.sums.pop(part.figure(name), None))
        return [replies[node] for node in sorted(replies)]

    def _set_up(self, nodes: list[int]) -> dict[int, list[bytes]]:
        """Put the clients in a ring, and get each one's two public keys."""
        settings = self._settings
        if len(nodes) < settings.min_clients:
            self._was_close = len(nodes) == settings.min_clients - 1
            raise NoUpdateError(
                f"SecAgg+ needs {settings.min_clients} clients, and the round has {len(nodes)}."
            )
        shares, self._threshold = settings.sizes(len(nodes))
        # In a sparse ring, one client more or fewer may also change the number of shares.
        fewer, more = (settings.sizes(len(nodes) + step)[0] for step in (-1, 1))
        self._margin = max(abs(shares - fewer), abs(more - shares)) if more <= len(nodes) else 0
        ring, reach = random.SystemRandom().sample(nodes, len(nodes)), shares // 2
        self._neighbours = {
            node: {ring[(at + offset) % len(ring)] for offset in range(-reach, reach + 1)}
            for at, node in enumerate(ring)
        }
        terms = {
            _Key.SAMPLE_NUMBER: len(nodes),
            _Key.SHARE_NUMBER: shares,
            _Key.THRESHOLD: self._threshold,
            _Key.CLIPPING_RANGE: float(settings.max_value),
            _Key.TARGET_RANGE: FLOWER_LEVELS,
            _Key.MOD_RANGE: FLOWER_MODULUS,
            _Key.MAX_WEIGHT: settings.max_weight,
        } | ({masks.FORM_KEY: masks.FORM} if self._is_strong else {})
        answers = self._step(_Step.SETUP, dict.fromkeys(nodes, terms))
        able = [node for node in answers if answers[node].get(masks.FORM_KEY) == masks.FORM]
        if able and len(able) < len(answers):
            reason = (
                "The client can make only Flower's masks, which would weaken everyone's. Run "
                "fedet.client_app on it, or pass fedet.SecAgg(flower_masks=True)."
            )
            for node in answers.keys() - set(able):
                self._exchange.fail(node, reason, "needs-secagg")
            return self._set_up(sorted(able))
        self._is_strong = bool(able) if answers else self._is_strong
        self._require_threshold(set(answers))
        return {
            n: [each[_Key.PUBLIC_KEY_1], each[_Key.PUBLIC_KEY_2]] for n, each in answers.items()
        }

    def _share_keys(self, keys: dict[int, list[bytes]]) -> dict[int, dict[int, bytes]]:
        """For each client, the encrypted shares that its neighbours have made for it."""
        theirs = {n: {str(m): keys[m] for m in self._neighbours[n] & keys.keys()} for n in keys}
        answers = self._step(_Step.SHARE_KEYS, theirs)
        self._require_threshold(set(answers))
        inboxes: dict[int, dict[int, bytes]] = {node: {} for node in answers}
        for node, answer in answers.items():
            for other, text in zip(
                answer[_Key.DESTINATION_LIST], answer[_Key.CIPHERTEXT_LIST], strict=True
            ):
                inboxes.get(other, {})[node] = text
        # Nobody masks with a client that has left by now, so nobody needs its shares.
        self._neighbours = {node: self._neighbours[node] & answers.keys() for node in answers}
        return inboxes

    def _collect(
        self, inboxes: dict[int, dict[int, bytes]], total: StrongSum | FlowerSum
    ) -> dict[int, Reply]:
        """Send the requests, and add each masked reply to `total` as it comes."""
        replies: dict[int, Reply] = {}

        def add(request: Request, reply: Reply) -> None:
            total.add(reply.secagg or {}, self._screen.reply(request, reply), request)
            replies[reply.client] = replace(reply, secagg=None)

        terms = {
            node: {_Key.SOURCE_LIST: list(inbox), _Key.CIPHERTEXT_LIST: list(inbox.values())}
            | total.terms
            for node, inbox in inboxes.items()
        }
        self._step(_Step.COLLECT_MASKED_VECTORS, terms, add)
        self._require_threshold(set(replies))
        return replies

    def _unmask(
        self, summed: set[int], keys: dict[int, list[bytes]], total: StrongSum | FlowerSum
    ) -> None:
        """Rebuild each summed client's seed, and the private key of each that dropped out."""
        neighbours = self._neighbours
        terms = {
            node: {
                _Key.ACTIVE_NODE_ID_LIST: list(neighbours[node] & summed),
                _Key.DEAD_NODE_ID_LIST: list(neighbours[node] - summed),
            }
            for node in summed
        }
        answers = self._step(_Step.UNMASK, terms)
        self._require_threshold(set(answers))
        shares: dict[int, list[bytes]] = {node: [] for node in neighbours}
        for answer in answers.values():
            for owner, share in zip(
                answer[_Key.NODE_ID_LIST], answer[_Key.SHARE_LIST], strict=True
            ):
                shares[owner].append(share)
        for node, held in shares.items():
            secret = flower.combine_shares(held[: self._threshold])
            if node in summed:
                total.add_mask(secret, negative=True)
                continue
            public = {other: keys[other][0] for other in neighbours[node] & summed}
            for other, shared in flower.shared_secrets(secret, public).items():
                total.add_mask(shared, negative=node < other)

    def _step(
        self,
        step: str,
        terms: Mapping[int, Mapping[str, Any]],
        take: Callable[[Request, Reply], None] | None = None,
    ) -> dict[int, Any]:
        """Each client's answer to one step. The step that has a `take` carries the requests."""
        answers, sent = {}, {}

        def read(request: Request, reply: Reply) -> None:
            if reply.details:
                require_version(reply.details)
                self._is_fedet.add(reply.client)
            if not _ANSWERS[step] <= (reply.secagg or {}).keys():
                raise StateError(
                    f"The reply is not the {step} step of SecAgg+. Add secaggplus_mod."
                )
            if take is None:
                answers[reply.client] = reply.secagg
            else:
                take(request, reply)

        for node in sorted(terms):
            request = self._requests[node]
            stage, group = request.stage, request.envelope.group
            if take is None:
                request = Request(stage=stage, envelope=Envelope(group=group))
            elif node not in self._is_fedet:  # Flower's mod works only in the legacy API.
                request = replace(request, envelope=Envelope.legacy("train", group))
            sent[node] = replace(request, kind=stage, secagg={_Key.STAGE: step, **terms[node]})
        self._exchange.ask(sent)
        list(self._exchange.receive(read, self._enough and max(self._enough, self._threshold + 1)))
        return answers

    def _require_threshold(self, stayed: set[int]) -> None:
        spare = (
            min(len(holders & stayed) for holders in self._neighbours.values()) - self._threshold
        )
        self._was_close |= -1 - self._margin <= spare <= self._margin
        if spare < 0:
            raise NoUpdateError(
                f"SecAgg+ gave no sum: too few of the {len(self._requests)} clients stayed."
            )


def _largest_product(settings: SecAgg, request: Request, reach: float | None) -> float:
    """The bound on a client's weight times a value's change.

    Args:
        reach: Under DP, the furthest that a clipped update can move a value. The bound follows it,
            so that rounding is as nothing beside the clipping norm.
    """
    if request.terms.weight is None or reach is None:
        return settings.largest_product
    finite = (np.abs(a[np.isfinite(a)]).max(initial=0) for a in request.arrays.values())
    float32_step = float(max(finite)) * float(np.finfo(np.float32).eps)
    return min(settings.largest_product, 2 * request.terms.weight * (reach + float32_step))
