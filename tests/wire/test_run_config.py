"""Flower's run config, on each way by which it reaches a client."""

import warnings

import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.serverapp.strategy import FedProx

import fedet
from fedet.simulation.grid import LocalGrid
from fedet.wire.arrays import from_record, to_record
from fedet.wire.flower import recorddict_compat
from fedet.wire.run_config import beneath
from tests import fleet
from tests.fleet import assert_close, mlp

pytestmark = pytest.mark.filterwarnings("error::fedet.FedetWarning")

DATA = fleet.partitions()[1]
RUN = {"num-server-rounds": 1, "local-epochs": 3, "learning-rate": 0.5, "momentum": 0.9}
RUN |= {"shuffle": False, "fraction-train": 1, "fraction-evaluate": 0, "dataset": "ours"}


def in_run(app, run_config):
    def answer(message, context):
        context.run_config = run_config
        return app(message, context)

    return answer


def stock_app():
    def client_fn(context: Context):
        return fedet.ExecuTorchClient(fleet.program(), DATA).to_client()

    return ClientApp(client_fn=client_fn)


def stock_message_app():
    app, client = ClientApp(), fedet.ExecuTorchClient(fleet.program(), DATA)

    @app.train()
    def _(message, context):
        content = message.content
        arrays, _, _ = client.fit(content["arrays"].to_numpy_ndarrays(), content["config"])
        record = to_record(dict(zip(content["arrays"], arrays, strict=True)))
        return Message(RecordDict({"arrays": record}), reply_to=message)

    return app


def by_message(app, config):
    arrays = to_record(fleet.state_of(mlp()))
    reply = fleet.ask(app, RecordDict({"arrays": arrays, "config": ConfigRecord(config)}))
    return from_record(reply.content["arrays"])


def by_legacy(app, config):
    state = fleet.state_of(mlp())
    ins = FitIns(ndarrays_to_parameters(list(state.values())), config)
    reply = fleet.ask(app, recorddict_compat.fitins_to_recorddict(ins, True))
    result = recorddict_compat.recorddict_to_fitres(reply.content, True)
    return dict(zip(state, parameters_to_ndarrays(result.parameters), strict=True))


@pytest.mark.parametrize(
    ("build", "ask"),
    [
        (lambda: fleet.app([DATA]), by_message),
        (lambda: fleet.app([DATA]), by_legacy),
        (stock_app, by_legacy),
        (stock_message_app, by_message),
    ],
)
def test_a_client_trains_by_the_run_config_beneath_the_request(build, ask):
    trained = ask(in_run(build(), RUN), {"lr": 0.05})
    assert_close(trained, fleet.train(mlp(), DATA, epochs=3, lr=0.05, momentum=0.9))


def serve(run_config, **options):
    """A run whose client does not read the run config, as one of the first release does not."""
    sent = []

    def note(message, context, call_next):
        sent.append(dict(message.content["config"]))
        return call_next(message, context)

    server = fedet.server_app(fleet.program(), **{"rounds": 1} | options)
    grid = LocalGrid.serving(fleet.app([DATA], mods=[note]), 1)
    server(grid, Context(1, 1, {}, RecordDict(), run_config))
    return server.result, sent[-1]


@pytest.mark.parametrize("config", [{"weight-decay": 0.1}, lambda _: {"weight-decay": 0.1}])
def test_the_server_sends_the_keys_and_its_default_seed_gives_way(config, tmp_path):
    result, sent = serve(RUN | {"seed": 7}, config=config, run_dir=tmp_path)
    expected = fleet.train(mlp(), DATA, epochs=3, lr=0.5, momentum=0.9, weight_decay=0.1)
    assert_close(result.state_dict, expected)
    assert sent["seed"] == 7 and "dataset" not in sent
    assert '"local-epochs": 3' in (tmp_path / "history.jsonl").read_text()


def test_a_schedule_may_start_from_the_run_config():
    with warnings.catch_warnings(action="error", category=fedet.FedetWarning):
        _, sent = serve({"lr": 0.5}, config=lambda number: {"lr": 0.5 * 0.5**number})
    assert sent["lr"] == 0.25


def test_a_client_refuses_a_key_that_it_cannot_use():
    request = {"arrays": fedet.initial_arrays(fleet.program()), "config": ConfigRecord()}
    reply = fleet.ask(in_run(fleet.app([DATA]), RUN | {"batch-size": 64}), RecordDict(request))
    assert "batch-size" in reply.error.reason


@pytest.mark.parametrize(
    ("run_config", "options", "text"),
    [
        ({"lr": 0.5}, {"config": {"learning_rate": 0.1}}, "lr=0.5.*sends 0.1"),
        ({"seed": 7}, {"seed": 3}, "seed=7.*sends 3"),
        ({"num-server-rounds": 5}, {}, "rounds=5.*come to 1"),
        ({"fraction-fit": 0.5}, {"strategy": FedProx()}, "fit=0.5.*come to 1"),
        ({"fraction-evaluate": 0.5}, {"evaluate_clients": False}, "evaluate=0.5.*come to 0"),
        (
            {"proximal-mu": 0.5},
            {"strategy": FedProx(min_train_nodes=1, min_available_nodes=1)},
            "proximal-mu=0.5.*sends 0.0",
        ),
    ],
)
def test_the_server_refuses_what_it_would_override(run_config, options, text):
    with pytest.raises(fedet.ConfigError, match=text):
        serve(run_config, **options)


def test_the_rounds_and_fractions_of_the_run_config_take_effect():
    server = fedet.server_app(fleet.program())
    run_config = {"num-server-rounds": 3, "fraction-fit": 0.5, "fraction-evaluate": 0.25}
    grid = LocalGrid.serving(fleet.app([DATA] * 8), 8)
    server(grid, Context(1, 1, {}, RecordDict(), run_config))
    history = server.result.history
    assert [(len(each.participants), len(each.client_scores)) for each in history] == [(4, 2)] * 3


@pytest.mark.parametrize(
    ("own", "run_config", "text"),
    [
        ({}, {"optimizer": "fedadam"}, "'sgd', 'adam'"),
        ({"optimizer": "adam"}, {"momentum": 0.9}, "belong to SGD"),
        ({}, {"lr": "x"}, "finite number"),
        ({}, {"learning-rate": 0.2, "lr": 0.1}, "one setting"),
        ({"epochs": 2}, {"local-steps": 5}, "both 'local-steps' and 'local-epochs'"),
        ({"proximal-mu": 0.0}, {"proximal_mu": 0.1}, "sends 0.0"),
        ({}, {"local-epoch": 2}, "Did you mean 'local-epochs'"),
        ({}, {"train.learning-rate": 0.1}, "Did you mean 'lr'"),
        ({}, {"num_train_epochs": 2}, "Did you mean 'local-epochs'"),
    ],
)
def test_what_cannot_apply_is_refused(own, run_config, text):
    with pytest.raises(fedet.ConfigError, match=text):
        beneath(own, run_config, fleet.program().manifest)


@pytest.mark.parametrize(
    ("own", "run_config", "added"),
    [
        ({}, {"Epochs": "2"}, {"local-epochs": "2"}),
        ({"lr": 0.1}, {"train.lr": 0.1, "lr": "0.1"}, {}),
        ({}, {"epsilon": 8, "clipping-norm": 1, "server-round": 2, "server-lr": 1}, {}),
    ],
)
def test_the_apps_own_keys_are_left_alone(own, run_config, added):
    assert beneath(own, run_config, fleet.program().manifest) == own | added
