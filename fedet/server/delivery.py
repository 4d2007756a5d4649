"""Gives devices a model to serve."""

from collections.abc import Sequence

from fedet.aliases import Tensors
from fedet.data.names import Names
from fedet.errors import FedetError
from fedet.program import Program
from fedet.server.detour import ProgramSender
from fedet.server.exchange import Exchange
from fedet.server.history import Failure
from fedet.server.nodes import Fleet
from fedet.server.tables import TableNames
from fedet.wire.npy import frozen
from fedet.wire.protocol import GIVE_MODEL, AlgorithmSpec, Details, Reply, Request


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
    request = Request(stage="evaluate", kind=GIVE_MODEL, arrays=frozen(arrays), terms=sender.terms)
    exchange = Exchange(fleet.open(), "evaluate", sender, TableNames(names), timeout)
    exchange.ask(dict.fromkeys(nodes, request.with_terms(**terms)))
    answers: dict[int, Details | Failure] = {}

    def read(_: Request, reply: Reply) -> None:
        if reply.details is None:
            raise FedetError("The node is not one of fedet's.")
        answers[reply.client] = reply.details

    failures = list(filter(None, exchange.receive(read, (len(nodes) + 1) // 2)))
    return answers | {failure.client: failure for failure in failures}
