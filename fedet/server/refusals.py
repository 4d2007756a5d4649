"""Runs that would not be the ones that were asked for. They are refused before round 1."""

import bisect
import math
import warnings
from collections.abc import Iterable

from fedet.errors import ConfigError, FedetWarning
from fedet.server.flower import strategy_state
from fedet.server.flower.strategies import counts_examples
from fedet.server.plan import Plan
from fedet.server.pooling import Pooling
from fedet.wire.config import RoundConfig, unread

_MINIMA = ("min_available_clients", "min_available_nodes", "min_fit_clients", "min_train_nodes")
_EVALUATE_MINIMA = ("min_evaluate_clients", "min_evaluate_nodes")


def check_plan(plan: Plan) -> None:
    for check in (_check_strategy, _check_privacy, _check_compression, _check_scores):
        check(plan)
    if not callable(plan.options.config):
        others = RoundConfig.parse(plan.round_config(1)).others
        if plan.simulated.has_plain_clients:
            require_read(plan, others)


def require_read(plan: Plan, keys: Iterable[str]) -> None:
    """Refuse the keys that no client reads, unless the server's own code may, or the app's."""
    if not plan.has_own_code and (idle := [key for key in keys if key not in plan.run_config]):
        raise unread(idle)


def check_population(plan: Plan, clients: int) -> None:
    """Refuse a simulation that would wait for ever for more than its `clients`."""
    info, secagg = plan.strategy, plan.options.secagg
    if plan.dp and clients < plan.dp.fewest_online:
        raise ConfigError(
            f"The DP strategy needs {plan.dp.fewest_online} clients, but there are {clients}. Give "
            "it their true number, or add clients."
        )
    needs = {name: info.setting(name) for name in _MINIMA}
    fractions = ["fraction_fit", "fraction_train"]
    if plan.options.evaluate_clients and info.setting("fraction_evaluate") != 0:
        needs |= {name: info.setting(name) for name in _EVALUATE_MINIMA}
        fractions.append("fraction_evaluate")
    needs |= {name: int((info.setting(name) or 0) * clients) for name in fractions}
    for name, need in needs.items():
        if need is not None and need > clients:
            raise ConfigError(
                f"The strategy's {name}={info.setting(name)} needs {need} clients, but there "
                f"are {clients}. Lower it, or add clients."
            )
    if info.rule and clients < (fewest := info.rule.fewest_clients(info.inner)):
        raise ConfigError(
            f"{info.name} needs {fewest} clients to withstand the malicious ones that it is set "
            f"for, but there are {clients}. Add clients, or use FedMedian."
        )
    if plan.quorum_of(clients) > clients:
        raise ConfigError(f"quorum is {plan.options.quorum}, but there are {clients} clients.")
    if secagg:
        secagg.check(clients)


def check_turns(plan: Plan, clients: int | None) -> None:
    """Refuse a run that would run out of clients that it may ask."""
    if not (clients and (dp := plan.dp) and (limits := dp.limits)):
        return
    later = range(1, plan.rounds - len(dp.ledger) + 1)  # The budget may end the run sooner.
    rounds = len(dp.ledger) + bisect.bisect(later, False, key=lambda n: not dp.affords(n))
    if rounds and clients < (needed := limits.clients_for(rounds, dp.fewest_online)):
        raise ConfigError(
            f"{rounds} rounds of {dp.fewest_online} clients need {needed} clients in all under "
            f"{limits}, but there are {clients}. Loosen the limits, or lower clients_per_round."
        )


def _check_strategy(plan: Plan) -> None:
    info, options, algorithm = plan.strategy, plan.options, plan.options.algorithm
    if hasattr(info.inner, "q_param") and info.setting("evaluate_fn") is None:
        raise ConfigError("The legacy QFedAvg weighs updates by a loss. Give it an evaluate_fn.")
    if type(info.layers[0]).__dict__.get("start") and not info.is_stock:
        raise ConfigError(
            f"{info.name} has a start of its own, and fedet runs the rounds itself. Use on_round=."
        )
    if options.resume and (name := strategy_state.unsavable(info)):
        raise ConfigError(
            f"Cannot resume with {name}, because its state cannot be saved. Give it the "
            "methods state_dict() and load_state_dict(state)."
        )
    if plan.is_private and not plan.trains and plan.rounds > 1:
        raise ConfigError(
            f"{type(algorithm).__name__} takes one round, and more would only spend ε."
        )
    if plan.fedbuff and not plan.trains:
        raise ConfigError("FedBuff would count some clients twice in this run. Leave it out.")
    if plan.fedbuff and (options.secagg or options.quorum):
        name = "secagg" if options.secagg else "quorum"
        raise ConfigError(
            f"{'SecAgg+' if options.secagg else 'A quorum'} needs all the clients of a round to "
            f"work at once, and under FedBuff they do not. Leave out one of {name} and FedBuff."
        )
    if not counts_examples(info.weight_key) and (options.secagg or plan.weighs_equally):
        cause = "SecAgg+" if options.secagg else "DP" if plan.dp else "weighting='uniform'"
        raise ConfigError(
            f"The strategy has weighted_by_key={info.weight_key!r}, which {cause} cannot use. "
            "Leave out one of them."
        )
    if algorithm and algorithm.needs_exact_means:
        noisy = "central DP" if plan.dp else "local DP" if plan.simulated.has_local_dp else None
        if noisy or not info.is_plain_mean:
            raise ConfigError(
                f"{type(algorithm).__name__} needs the exact mean of the clients' updates, which "
                f"{noisy or info.name} does not give. Leave one out."
            )


def _check_privacy(plan: Plan) -> None:
    info, dp, secagg = plan.strategy, plan.dp, plan.options.secagg
    if plan.is_private and not (info.rule and info.rule.is_mean):
        raise ConfigError(
            f"The noise of DP is enough only for a mean, and one client may move the result of "
            f"{info.name}'s own aggregation further than that. Wrap FedAvg, FedProx or a server "
            "optimiser, or a subclass that does not override the aggregation."
        )
    clips_on_server = dp and not dp.clips_on_clients and not dp.accounting
    if secagg and (clips_on_server or (info.family and not info.family.is_mean)):
        raise ConfigError(
            f"{type(info.layers[0]).__name__ if clips_on_server else info.name} needs each "
            "client's update, and under SecAgg+ the server sees only their mean. Use a strategy "
            "that averages, with clipping on the clients."
        )
    if (chance := _chance_to_tip_secagg(plan)) > 0.01:
        warnings.warn(
            f"With a chance of {chance:.0%}, some round draws so few clients that SecAgg+ is "
            "within one of its threshold. Such a round gets no credit for sampling, so ε grows "
            "faster, and a budget ends the run early. Raise sample_rate, or add clients.",
            FedetWarning,
            stacklevel=5,
        )


def _chance_to_tip_secagg(plan: Plan) -> float:
    """The chance that some round draws just enough clients for SecAgg+, or one too few."""
    if not (plan.options.secagg and plan.dp and plan.dp.has_secret_sample):
        return 0
    clients, rate = plan.dp.population or 0, plan.dp.sample_rate or 1
    least = plan.options.secagg.min_clients
    logs = (
        math.log(math.comb(clients, n)) + n * math.log(rate) + (clients - n) * math.log1p(-rate)
        for n in (least - 1, least)
        if n <= clients
    )
    return 1 - (1 - sum(map(math.exp, logs))) ** plan.rounds


def _check_compression(plan: Plan) -> None:
    if (compression := plan.compression) is None:
        return
    if plan.options.secagg:
        raise ConfigError(
            "SecAgg+ sums whole masked updates, so they cannot be compressed. Leave out one of "
            "secagg and compression."
        )
    if plan.is_private and not plan.trains:
        raise ConfigError("Compression would bias what this run finds under DP. Leave it out.")
    if plan.dp and plan.dp.clips_on_clients:
        raise ConfigError(
            "Compression can push an update past the norm to which the client has clipped it. "
            "Clip on the server, or leave out compression."
        )
    if compression.fraction < 1 and (family := plan.strategy.family) and family.goes_by_value:
        raise ConfigError(
            f"Under top-k most clients send 0 for any one value, so {plan.strategy.name} would "
            "discard the others as outliers and hardly train. Use compression='int8'."
        )


def _check_scores(plan: Plan) -> None:
    options, simulated, info = plan.options, plan.simulated, plan.strategy
    has_test, on_clients = options.test is not None, options.evaluate_clients
    if on_clients and (simulated.has_local_dp or simulated.has_record_dp):
        raise ConfigError(
            "Under local_dp or record_dp the clients report no scores, since no noise would "
            "protect them. Leave out client_tests and evaluate_clients, and score with test=."
        )
    counted = Pooling(plan.metrics).asked if on_clients else {}
    idle = [name for name in plan.metrics if name not in counted]
    if idle and not has_test and not (on_clients and simulated.has_metrics):
        raise ConfigError(
            f"metrics= has no effect for {idle[0]!r:.80}, because there is no test data to score. "
            "Give test=, or have the clients evaluate. One that is not pooled must then be given "
            "to each ExecuTorchClient."
        )
    if plan.schema.personal and (
        (has_test and not simulated.personal) or info.setting("evaluate_fn")
    ):
        raise ConfigError(
            "The server never sees the personal tensors, so its score would be that of a model "
            "that nobody has. Leave out test= or evaluate_fn, and pass evaluate_clients=True."
        )
    if plan.schema.personal and has_test and plan.is_private and not options.exact_history:
        raise ConfigError(
            "With personal tensors, test= scores the clients' own models, which no noise protects. "
            "Leave it out, or pass exact_history=True."
        )
    # What clients and the user's strategy report is known only later.
    if plan.goal and not on_clients and info.is_stock and not info.setting("evaluate_fn"):
        names = [] if plan.is_private and not options.exact_history else ["train_loss"]
        if has_test:
            names += ["loss", *["accuracy"] * bool(plan.program.manifest.accuracy), *plan.metrics]
        if plan.goal.name not in names:
            raise ConfigError(
                f"keep_best names {plan.goal.name!r:.80}, but this run has only the scores "
                f"{names}. Name one of those, or give it test data or a metric."
            )
