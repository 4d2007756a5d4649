"""The Flower NumPyClient around a training program."""

from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.common import NDArrays, Scalar

from fedet._version import __version__
from fedet.algorithms.base import Algorithm
from fedet.aliases import Config, Stage, Tensors
from fedet.client.context import find_node
from fedet.client.legacy import LegacyClient
from fedet.client.node import Node
from fedet.client.round import LocalClient
from fedet.client.state import Store
from fedet.device import Device
from fedet.errors import ConfigError
from fedet.runtime.cache import ProgramLike
from fedet.runtime.metrics import Metric
from fedet.wire.config import require_mapping
from fedet.wire.protocol import EVAL_LOSS, Reply, Request, Terms
from fedet.wire.tensors import as_float


class ExecuTorchClient(NumPyClient):
    """Trains a program on one client's data, as a round's config says.

    Clients of one program share one loaded copy of it, so they are cheap to build.

    Args:
        program: A `Program`, or the path of a .pte. Leave it out to run the program that the
            server names, or else the one installed on the device.
        train: The examples to train on: a pair of arrays, a map-style data set, or a path that
            `fedet.data.load_arrays` reads.
        test: The examples that `evaluate` scores.
        personal: Patterns such as `"head.*"` for the tensors that never leave this client.
        metrics: Extra scores for `evaluate`, as `{name: fn(outputs, targets)}`.
        algorithm: What the client does in a round. A server can name a built-in one, so only an
            algorithm of your own must be given here.
        context: The node's Flower `Context`, for its identity, its state and its device. The
            default is that of the `ClientApp` which is answering a message.
        client_id: Tells this client's shuffling and dropout from that of the others.
            The default is the node's `partition-id`, or else its node id.
        device: The `Device` whose limits this client obeys, and whose folder keeps its state.
            Under any `ClientApp`, the one that the node config names as `fedet-device` wins.
            A real node that names none has a folder in the user's state directory.
        store: Keeps personal tensors and all other state between rounds. By default the
            device does, or else a simulated node's `context.state`, or else this object.
        method: The program's joint method, if it has several.
        threads: The number of threads for the process's runtime.

    Attributes:
        parameter_names: The name of each array of `get_parameters`.
        local: The client without Flower, for `client_app`.

    Example:
        >>> client = fedet.ExecuTorchClient(program, train=(x, y))
        >>> weights, examples, metrics = client.fit(client.get_parameters(), {"lr": 0.1})
        >>> examples == len(x)
        True
    """

    def __init__(
        self,
        program: ProgramLike | None = None,
        train: Any = None,
        test: Any = None,
        *,
        personal: str | Iterable[str] = (),
        metrics: Mapping[str, Metric] | None = None,
        algorithm: Algorithm | None = None,
        context: Context | None = None,
        client_id: int | str | None = None,
        device: Device | None = None,
        store: Store | None = None,
        method: str | None = None,
        threads: int | None = None,
    ) -> None:
        if device is not None and not isinstance(device, Device):
            raise ConfigError(f"device is {device!r:.80}, but must be a fedet.Device(folder).")
        if store is not None and not isinstance(store, Store):
            raise ConfigError(f"store is {store!r:.80}, but must have a dict's get and [key] =.")
        if context is not None and not isinstance(context, Context):
            raise ConfigError(f"context is {context!r:.80}, but must be the one client_fn gets.")
        self._context, self._last_node = context, find_node(context) or Node()
        self.local = LocalClient(
            self._last_node,
            program,
            train,
            test,
            personal=personal,
            metrics=metrics,
            algorithm=algorithm,
            client_id=client_id,
            device=device,
            store=store,
            method=method,
            threads=threads,
        )
        self.local.has_own_code |= type(self) is not ExecuTorchClient
        self.parameter_names = list(self.local.schema.shared)

    def to_client(self) -> Client:
        """This client for Flower's `start_client`. It outlives the rounds that it declines."""
        return LegacyClient(self, self._node)

    def get_properties(self, config: Config | None = None) -> dict[str, Scalar]:
        """The version of fedet, the program's digest and batch size, and the example counts."""
        program, data = self.local.program, self.local.data
        counts = {
            "train-examples": len(data["train"] or ()),
            "test-examples": len(data["evaluate"] or ()),
        }
        return {
            "fedet-version": __version__,
            "program-digest": program.digest,
            "batch-size": program.manifest.batch_size,
            **({} if self._node().gate.required.local_dp else counts),
        }

    def get_parameters(self, config: Config | None = None) -> NDArrays:
        """The shared float tensors, as float32 and at least 1-D."""
        state = self.local.program.initial | self.local.latest
        return [as_float(state[name]).copy() for name in self.parameter_names]

    def state_dict(self) -> Tensors:
        """A copy of this client's whole state: its latest weights and its personal tensors."""
        local = self.local
        state = local.program.initial | local.latest | local.personal(self._node())
        return {name: array.copy() for name, array in state.items()}

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Train from `parameters`. The arrays returned mirror them in order and shape.

        Whatever the algorithm sends comes after them.
        """
        reply = self._answer("train", parameters, config)
        return [a.copy() for a in reply.arrays.values()], reply.count, reply.legacy_metrics()

    def evaluate(
        self, parameters: NDArrays, config: Config
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Score `parameters`, with this client's personal tensors, on its test examples."""
        reply = self._answer("evaluate", parameters, config)
        metrics = reply.legacy_metrics()
        return metrics.pop(EVAL_LOSS), reply.count, metrics

    def _answer(self, stage: Stage, parameters: NDArrays, config: Config) -> Reply:
        node = self._node()
        try:
            config, terms = Terms.split(require_mapping(config))
            request = Request(
                stage=stage,
                arrays={str(index): array for index, array in enumerate(parameters)},
                by_position=True,
                config=config,
                terms=terms,
                received=node.request.received,
            )
            reply = self.local.answer(self.local.named(request), node)
        except Exception as error:
            if not node.is_own_app:
                node.log_failure(stage, error)
            raise
        # Under `client_app` the gate comes later, after the mods.
        return reply if node.is_own_app else node.gate.select(reply)

    def _node(self) -> Node:
        """One client may serve many messages."""
        self._last_node = find_node(self._context) or self._last_node
        return self._last_node
