"""One call from a stock strategy to a ServerApp."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedet.errors import FedetError
from fedet.runtime.cache import ProgramLike
from fedet.runtime.options import takes
from fedet.server.nodes import Fleet
from fedet.server.options import Options
from fedet.server.plan import Plan
from fedet.server.refusals import check_plan
from fedet.server.results import RunResult
from fedet.server.rounds import OnUpdate
from fedet.server.run import Run
from fedet.server.run_config import with_run_config
from fedet.server.superlink import SuperLinkFleet

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _takes(
    options: Callable[_P, Any],
) -> Callable[[Callable[..., _R]], Callable[Concatenate[ProgramLike, _P], _R]]:
    """Show the keywords of `options` in place of `**`, to `help` and to editors."""
    return takes(options)  # type: ignore[return-value]


@_takes(Options)
def server_app(program: ProgramLike, **options: Any) -> "FedetServerApp":
    """Build a Flower `ServerApp` that runs any stock strategy, legacy or Message.

    It sends the program to clients that lack it, screens each reply before the strategy sees it,
    and keeps a record of each round.

    Args:
        program: The program that the clients train, or the path of its .pte.
        rounds: The number of the last round. The default is the run config's, or else 10.
        strategy: A Flower strategy, or `fedet.algorithms.FedBuff`. None is FedAvg over all clients.
        algorithm: What the clients do in a round and the server does with their means, such as
            `fedet.algorithms.Scaffold()`. None is plain local training.
        config: The round config, or a function from the round's number to it. The training keys
            of Flower's run config fill in the rest.
        initial: The weights to start from, in place of the program's. A whole
            `model.state_dict()` travels whole, as ordinary PyTorch clients need. Clients start
            their personal tensors from it too.
        personal: The clients' patterns for personal tensors, which are then not sent.
        weighting: Weigh each update by its `"examples"`, or all alike if `"uniform"`.
        test: Examples on which the server scores the model after each round.
        metrics: Extra scores for `test`, as `{name: fn(outputs, targets)}`. Those of
            `fedet.metrics` also score the pooled rows of the clients that evaluate.
        evaluate_clients: Also have the strategy ask clients to score the model.
        evaluate_every: Score the model only in every so many rounds, and in the last.
        compression: `"int8"`, `"topk"` or `"topk:FRACTION"`, for smaller uploads.
        secagg: Aggregate through SecAgg+.
        seed: Decides the sampling and each client's shuffling, but never DP noise.
        run_dir: A folder for the checkpoint and the history, both written after each round. A real
            run with none gets one in the user's state directory, and says where.
        resume: Carry on from the checkpoint in `run_dir`, if there is one.
        keep_best: The score by which to keep the best round's model, as `result.best`: `"loss"`,
            `"accuracy"`, or any other as `"max:NAME"` or `"min:NAME"`.
        exact_history: Under DP, also record what no noise protects: the clients' losses, their
            counts of labels, and who was in a secret sample. ε does not cover such a history.
        min_clients: How many nodes to wait for before the first round.
        quorum: The replies that a round needs: a number, or a fraction of the clients asked. The
            round ends soon after they have come. On a real fleet, a round with fewer does not
            count, and the run waits for nodes as long as it takes. Under central DP each round is
            paid for, so it waits for all its clients, and always counts.
        timeout: The seconds to wait for those nodes, and for the replies to each request. All
            the pieces of a program's base count as one request.
        deliver: End by giving the devices the run's model, or its best one with `keep_best` unless
            they have personal tensors.
        on_round: Called with each round's `RoundRecord`, whose `state_dict` is that round's model.
            If it returns True, the run ends there.
        method: The program's joint method, if it has several.

    Example:
        >>> app = fedet.server_app(program, rounds=20, config={"lr": 0.05, "local-epochs": 2})
    """
    return FedetServerApp(Plan(program, Options(**options)))


class FedetServerApp(ServerApp):
    """The app that `server_app` builds."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        check_plan(plan)
        self._plan = plan
        self._result: RunResult | None = None
        self.main()(self._run)

    @property
    def result(self) -> RunResult:
        """The model and history, once the app has run in this process."""
        if self._result is None:
            raise FedetError("This ServerApp has no result, as it has not finished a run.")
        return self._result

    @property
    def plan(self) -> Plan:
        """For `fedet fleet`, which runs it with a folder and a quorum of its own."""
        return self._plan

    def start(self, grid: Grid, on_update: OnUpdate | None = None) -> Run:
        """The run on `grid`, for a caller that takes it a round at a time."""
        return Run(self._plan, _fleet(grid), on_update)

    def _run(self, grid: Grid, context: Context) -> None:
        plan = self._plan
        if context.run_config:
            options = with_run_config(plan, context.run_config)
            check_plan(plan := Plan(plan.program.source, options, run_config=context.run_config))
        self._result = Run(plan, _fleet(grid)).finish()


def _fleet(grid: Grid) -> Fleet:
    return grid if isinstance(grid, Fleet) else SuperLinkFleet(grid)
