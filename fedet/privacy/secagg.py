"""The server's side of SecAgg+: Flower's workflow, as a way to deliver any strategy's requests."""

import itertools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.common import FitIns
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow

from fedet.aliases import Tensors
from fedet.checks import require_positive, whole
from fedet.errors import ConfigError, StateError
from fedet.privacy.strong_masks import StrongSum, levels
from fedet.wire import legacy_form
from fedet.wire.arrays import from_npy, to_npy
from fedet.wire.flower import combine_shares, secaggplus_constants, workflow_constants

# Flower quantises to int32 and masks in int64 whatever these are, so wide ones cost nothing.
_LEVELS = 2**30
_MODULUS = 2**52
_MASKED = secaggplus_constants.Key.MASKED_PARAMETERS

Send = Callable[[list[Message]], list[Message]]


@dataclass(frozen=True, kw_only=True)
class SecAgg:
    """Secure aggregation by Flower's SecAgg+: the server learns only the weighted mean.

    Attributes:
        shares: How many clients hold a share of each one's keys: a number, or a fraction of
            those sampled. The cost for a client grows with it.
        threshold: How many of those must stay to the end of the round: a number or a fraction.
        max_examples: The size of the largest client.
        max_value: The largest change of a value on such a client or, under Flower's masks, the
            largest value. A smaller client has more room in proportion. One that has too little
            drops out, and says so.
    """

    shares: int | float = 1.0
    threshold: int | float = 2 / 3
    max_examples: int = 65_536
    max_value: float = 8.0

    def __post_init__(self) -> None:
        whole("max_examples", self.max_examples, 1, _LEVELS)
        require_positive("max_value", self.max_value)
        for name, least in (("shares", 3), ("threshold", 2)):
            value = getattr(self, name)
            # Flower would read the number 1 as the fraction 1.0, and 3.0 as three times all.
            is_count = isinstance(value, numbers.Integral) and int(value) >= least
            if not is_count and not (isinstance(value, float) and 0 < value <= 1):
                raise ConfigError(
                    f"{name} is {value!r}, but must be an int of at least {least}, or a float "
                    "above 0 and at most 1."
                )
            object.__setattr__(self, name, int(value) if is_count else float(value))
        self._workflow()

    @property
    def min_clients(self) -> int:
        """The fewest clients with which a round can succeed."""
        return next(count for count in itertools.count(2) if self._suffice(count))

    def check(self, clients: int) -> None:
        """Refuse a round of `clients` that would fail even if none dropped out."""
        if not self._suffice(clients):
            raise ConfigError(
                f"SecAgg(shares={self.shares!r}, threshold={self.threshold:.3g}) cannot work in a "
                f"round of {clients} client(s). It needs at least 2, and as many holders of shares "
                "as its threshold. Sample more clients, or lower the threshold."
            )

    def error_bound(self, mean_examples: float, clients: int = 2) -> float:
        """How far rounding can move a value of the mean, in a round of `clients` of that size."""
        steps = min(_LEVELS // 2, levels(whole("clients", clients, 1, _LEVELS // 2)))
        return self.largest_product / steps / mean_examples

    @property
    def largest_product(self) -> float:
        """The bound on a client's number of examples times a value, or times its change."""
        return self.max_value * self._max_weight

    @property
    def _max_weight(self) -> float:
        # A power of two, so that no client's weight is rounded.
        return float(2 ** (int(self.max_examples) - 1).bit_length())

    def _suffice(self, clients: int) -> bool:
        """Whether a round of `clients` can work, by the arithmetic of Flower's setup stage."""
        workflow = self._workflow()
        shares, threshold = workflow.num_shares, workflow.reconstruction_threshold
        if isinstance(shares, float):
            shares = min(round(shares * clients) | 1, clients)
            shares = clients if shares <= 2 else shares
        if isinstance(threshold, float):
            threshold = round(threshold * shares)
        return max(threshold, 2) <= min(shares, clients)

    def _workflow(self) -> "_Workflow":
        # Flower gives each client an odd number of neighbours, and needs a share for each.
        try:
            return _Workflow(
                self.shares | 1 if isinstance(self.shares, int) else self.shares,
                self.threshold,
                max_weight=self._max_weight,
                clipping_range=float(self.max_value),
                quantization_range=_LEVELS,
                modulus_range=_MODULUS,
            )
        except ValueError as error:
            raise ConfigError(
                f"SecAgg(shares={self.shares!r}, threshold={self.threshold!r}) cannot work: {error}"
            ) from error


def secure_mean(
    settings: SecAgg,
    requests: Sequence[Message],
    send: Send,
    server_round: int,
    strong_sum: Callable[[], StrongSum | None],
    at_threshold: Callable[[], None],
) -> list[np.ndarray] | None:
    """The weighted mean of the updates that answer `requests`, or None if too few clients stay.

    The requests may be of either API. `send` delivers each of the protocol's four steps. After
    the third, `strong_sum` gives the sum if the round has the strong masks. `at_threshold` is
    called if one client more or fewer could have decided whether there is a sum.
    """
    strategy = _Relay(requests)
    state = RecordDict(
        {
            workflow_constants.MAIN_PARAMS_RECORD: ArrayRecord(),
            workflow_constants.MAIN_CONFIGS_RECORD: ConfigRecord(
                {workflow_constants.Key.CURRENT_ROUND: server_round}
            ),
        }
    )
    context = LegacyContext(Context(0, 0, {}, state, {}), strategy=cast(Any, strategy))
    workflow, spares = settings._workflow(), []
    workflow.strong_sum = strong_sum

    def send_and_receive(steps: list[Message], timeout: None) -> list[Message]:
        answers = send(steps)
        spares.append(workflow.spare({a.metadata.src_node_id for a in answers if a.has_content()}))
        return answers

    workflow(cast(Any, SimpleNamespace(send_and_receive=send_and_receive)), context)
    if min(spares, default=1) in (-1, 0):
        at_threshold()
    return strategy.mean


def check_step(request: RecordDict, reply: RecordDict) -> None:
    """Refuse a reply to a SecAgg+ step that would crash the workflow or spoil its sum."""
    key, stage = secaggplus_constants.Key, secaggplus_constants.Stage
    record = secaggplus_constants.RECORD_KEY_CONFIGS
    step = str(request.config_records[record][key.STAGE])
    wanted = {
        stage.SETUP: {key.PUBLIC_KEY_1, key.PUBLIC_KEY_2},
        stage.SHARE_KEYS: {key.DESTINATION_LIST, key.CIPHERTEXT_LIST},
        stage.COLLECT_MASKED_VECTORS: {key.MASKED_PARAMETERS},
        stage.UNMASK: {key.NODE_ID_LIST, key.SHARE_LIST},
    }[step]
    answer: Any = reply.config_records.get(record, {})
    if not wanted <= set(answer):
        raise StateError(f"The reply is not the {step} step of SecAgg+. Add secaggplus_mod.")


class MaskedSum:
    """Adds up updates under Flower's masks as they come. Its workflow would keep them all.

    Each reply's arrays are replaced by shared zeros, and `release` puts the sum in the last reply.
    Integers wrap at a multiple of the modulus, so the order does not matter.
    """

    def __init__(self, before: Tensors) -> None:
        shapes = [(1,), *(array.shape for array in before.values())]  # The first is the weight.
        self._sums = [np.zeros(shape, np.int64) for shape in shapes]
        self._zeros = list(map(to_npy, self._sums))
        self._last: ConfigRecord | None = None

    def add(self, reply: RecordDict) -> None:
        answer = reply.config_records[secaggplus_constants.RECORD_KEY_CONFIGS]
        parts: Any = answer[_MASKED]
        if not isinstance(parts, list) or not all(isinstance(data, bytes) for data in parts):
            raise StateError("The masked update is not a list of arrays.")
        masked = list(map(from_npy, parts))
        if [(a.shape or (1,), a.dtype.kind) for a in masked] != [
            (s.shape, "i") for s in self._sums
        ]:
            raise StateError("The masked update does not have the shapes of the request.")
        for total, array in zip(self._sums, masked, strict=True):
            total += array
        answer[_MASKED], self._last = self._zeros, answer

    def release(self) -> None:
        if self._last is not None:
            self._last[_MASKED], self._last = list(map(to_npy, self._sums)), None


class _Workflow(SecAggPlusWorkflow):
    strong_sum: Callable[[], StrongSum | None]

    def setup_stage(self, grid: Any, context: Any, state: Any) -> bool:
        self._round = state
        return super().setup_stage(grid, context, state)

    def spare(self, stayed: set[int]) -> int:
        """The least number, over all clients, by which their share holders exceed the threshold."""
        state = self._round
        holders = (len(state.nid_to_neighbours[node] & stayed) for node in state.sampled_node_ids)
        return int(min(holders) - state.threshold)

    def share_keys_stage(self, grid: Any, context: Any, state: Any) -> bool:
        """Forget the clients that left before they shared keys.

        Nobody masks with them, but Flower would ask for their shares and lose the round.
        """
        enough = super().share_keys_stage(grid, context, state)
        state.sampled_node_ids = set(state.active_node_ids)
        for neighbours in state.nid_to_neighbours.values():
            neighbours &= state.active_node_ids
        return enough

    def unmask_stage(self, grid: Any, context: Any, state: Any) -> bool:
        if (total := self.strong_sum()) is None:
            return super().unmask_stage(grid, context, state)
        summed, shares = state.active_node_ids, self._collect_shares(grid, context, state)
        if any(len(held) < state.threshold for held in shares.values()):
            return False
        for node, held in shares.items():
            secret = combine_shares(held[: state.threshold])
            if node in summed:
                total.remove_private_mask(secret)
            else:
                others = state.nid_to_neighbours[node] & summed
                keys = {other: state.nid_to_publickeys[other][0] for other in others}
                total.cancel_pairwise_masks(node, secret, keys)
        context.strategy.mean = total.mean()
        return True

    def _collect_shares(self, grid: Any, context: Any, state: Any) -> dict[int, list[bytes]]:
        """The shares of each summed client's seed, and of each other client's private key."""
        key, record = secaggplus_constants.Key, secaggplus_constants.RECORD_KEY_CONFIGS
        number = context.state[workflow_constants.MAIN_CONFIGS_RECORD][
            workflow_constants.Key.CURRENT_ROUND
        ]
        summed, steps = state.active_node_ids, []
        for node in summed:
            step = {
                key.STAGE: secaggplus_constants.Stage.UNMASK,
                key.ACTIVE_NODE_ID_LIST: list(state.nid_to_neighbours[node] & summed),
                key.DEAD_NODE_ID_LIST: list(state.nid_to_neighbours[node] - summed),
            }
            content = RecordDict({record: ConfigRecord(cast(Any, step))})
            steps.append(Message(content, node, MessageType.TRAIN, group_id=str(number)))
        shares: dict[int, list[bytes]] = {node: [] for node in state.sampled_node_ids}
        for reply in grid.send_and_receive(steps, timeout=None):
            if reply.has_content():
                own = reply.content[record]
                for owner, share in zip(own[key.NODE_ID_LIST], own[key.SHARE_LIST], strict=True):
                    shares[owner].append(share)
        return shares


class _Relay:
    """The legacy strategy that the workflow needs: it hands over requests and keeps the mean."""

    def __init__(self, requests: Sequence[Message]) -> None:
        self._requests = requests
        self.mean: list[np.ndarray] | None = None

    def configure_fit(self, *_: Any) -> list[tuple[Any, FitIns]]:
        contents = {id(request.content): request.content for request in self._requests}
        forms = {key: legacy_form.to_fitins(content) for key, content in contents.items()}
        return [
            (SimpleNamespace(node_id=request.metadata.dst_node_id), forms[id(request.content)])
            for request in self._requests
        ]

    def aggregate_fit(self, _round: int, results: Any, _failures: Any) -> tuple[None, dict]:
        self.mean = list(map(from_npy, results[0][1].parameters.tensors))
        return None, {}
