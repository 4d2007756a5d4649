"""Gives devices a model to serve."""

from collections.abc import Sequence

from flwr.app import ConfigRecord, Message, RecordDict

from fedet.aliases import Tensors
from fedet.data.names import Names
from fedet.errors import FedetError
from fedet.program import Program
from fedet.server.exchange import Exchange
from fedet.server.fleet import Fleet
from fedet.server.history import Failure
from fedet.server.tables import TableNames
from fedet.wire import messages
from fedet.wire.arrays import to_record
from fedet.wire.delivery import ProgramSender
from fedet.wire.flower import content_of
from fedet.wire.protocol import AlgorithmSpec, Details


def give_model(
    fleet: Fleet,
    nodes: Sequence[int],
    program: Program,
    arrays: Tensors,
    *,
    timeout: float,
    table_names: Names | None = None,
    algorithm: str | None = None,
    release: int | None = None,
) -> dict[int, Details | Failure]:
    """Make `arrays` the `latest_model` of each node, and send the program to any that lacks it.

    Once half of the nodes have it, the others get only a little more time.

    Args:
        arrays: The model as it travels in a round, or a whole `RunResult.state_dict`.
        algorithm: The name of the run's algorithm, whose personal model a device serves instead.
        release: The number that `Device.release` is to give.

    Returns:
        What each node says of itself, or why it does not have the model.
    """
    sender, names = ProgramSender(program), table_names or Names()
    terms = {
        "columns": names.to_json() if names else None,
        "algorithm": AlgorithmSpec(name=algorithm) if algorithm else None,
        "release": release,
    }
    config = ConfigRecord(sender.terms.model_copy(update=terms).as_config())
    content = content_of({"arrays": to_record(arrays), "config": config})
    exchange = Exchange(fleet.open(), "evaluate", sender, TableNames(names), timeout)
    exchange.send([Message(content, node, messages.GIVE_MODEL) for node in nodes])
    answers: dict[int, Details | Failure] = {}

    def read(node: int, reply: RecordDict) -> None:
        if (details := messages.read_details(reply)) is None:
            raise FedetError("The node is not one of fedet's.")
        answers[node] = details

    failures = list(filter(None, exchange.receive(read, (len(nodes) + 1) // 2)))
    return answers | {failure.client: failure for failure in failures}
