"""An algorithm's state and uploads under all that a round can do to an update."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.clientapp import ClientApp
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from fedet import optim
from fedet.algorithms import Ditto, FedNova, Scaffold, Weights
from fedet.wire import messages
from fedet.wire.arrays import to_record
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, assert_same, mlp

PARTS = fleet.partitions()
SIZES = [len(y) for _, y in PARTS]
FAMILIES = pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])


class Census(fedet.Algorithm):
    """Sends a client's labels and visits up, and the last mean down again."""

    means = ()

    def start(self, server):
        server.expect |= {"labels": np.zeros(3), "visits": 0}
        server.send["last"] = np.zeros(3)

    def train(self, client):
        client.fit()
        client.state["visits"] = client.state.get("visits", 0) + 1
        client.state["heard"] = client.received["last"]
        labels = np.bincount(client.data.arrays()[1], minlength=3) / len(client.data)
        client.send |= {"visits": client.state["visits"], "labels": labels}

    def update(self, server):
        self.means += (server.mean,)
        server.send["last"] = server.mean["labels"]


def own_app(algorithm, **options):
    def client_fn(context):
        data = PARTS[context.node_id]
        return fedet.ExecuTorchClient(fleet.program(), data, data, algorithm=algorithm)

    return fedet.client_app(client_fn, **options)


@FAMILIES
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-7), ({"secagg": fedet.SecAgg()}, 1e-4), ({"compression": "int8"}, 4e-3)],
    ids=["plain", "secagg", "int8"],
)
def test_the_server_sees_the_weighted_mean(family, options, tolerance):
    census = Census()
    fleet.simulate(algorithm=census, strategy=family.FedAvg(), **options)
    labels = np.bincount(np.concatenate([y for _, y in PARTS])) / sum(SIZES)
    assert [mean["visits"] for mean in census.means] == pytest.approx([1, 2], abs=1e-4)
    np.testing.assert_allclose(census.means[-1]["labels"], labels, atol=tolerance)


@FAMILIES
@pytest.mark.parametrize("algorithm", [Scaffold(), FedNova()], ids=str)
def test_secagg_changes_the_result_only_by_its_rounding(family, algorithm):
    masked = fleet.simulate(algorithm=algorithm, strategy=family.FedAvg(), secagg=fedet.SecAgg())
    assert_close(masked.state_dict, fleet.simulate(algorithm=algorithm).state_dict, 2e-4)


def test_under_secagg_no_array_leaves_a_client_in_the_clear(federation):
    app, sizes = fleet.app(), []

    def watched(request, context):
        reply = app(request, context)
        sizes.extend(len(record) for record in reply.content.array_records.values())
        return reply

    fed = federation(watched, fleet.program(), algorithm=Scaffold(), secagg=fedet.SecAgg())
    assert fed.run_round().updated
    assert not any(sizes)


def test_local_dp_clips_and_noises_the_uploads_together_with_the_update(federation):
    def update(**settings):
        app = fleet.app(local_dp=fedet.LocalDP(clipping_norm=0.01, **settings))
        fed = federation(app, fleet.program(), algorithm=Scaffold(), config=IN_ORDER)
        return Weights(fed.run_round().updates[2])

    assert update(epsilon=1e9).norm() == pytest.approx(0.01, rel=1e-3)
    noised, stddev = update(epsilon=0.1), fedet.LocalDP(clipping_norm=0.01, epsilon=0.1).stddev
    uploads = np.concatenate([a.ravel() for name, a in noised.items() if name.startswith("fedet/")])
    assert uploads.size == 67
    assert uploads.std() == pytest.approx(stddev, rel=0.5)


def test_top_k_takes_its_share_of_the_model_and_of_each_upload(federation):
    fed = federation(fleet.app(), fleet.program(), algorithm=Scaffold(), compression="topk:0.1")
    changed = {"model": 0, "upload": 0}
    for name, change in fed.run_round().updates[0].items():
        changed["upload" if name.startswith("fedet/") else "model"] += np.count_nonzero(change)
    assert changed == {"model": 7, "upload": 7}


def test_a_single_number_is_never_compressed():
    census = Census()
    fleet.simulate(algorithm=census, compression="topk:0.001")
    assert [mean["visits"] for mean in census.means] == [1, 2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"algorithm": Scaffold(), "strategy": message.FedMedian()}, "FedMedian is there to"),
        ({"algorithm": FedNova(), "strategy": message.FedAdam()}, "exact mean.*FedAdam"),
        (
            {"algorithm": FedNova(), "local_dp": fedet.LocalDP(clipping_norm=1, epsilon=1)},
            "exact mean.*local DP",
        ),
        ({"algorithm": Scaffold}, "must be an instance"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_before_the_run(options, words):
    asked = []
    with pytest.raises(fedet.ConfigError, match=words):
        fleet.simulate(mods=[lambda *_: asked.append(1)], **options)
    assert not asked


@pytest.mark.parametrize(
    ("send", "words"),
    [
        ({"labels": np.full(3, np.nan), "visits": 1}, "labels is not finite"),
        ({"labels": np.zeros(4), "visits": 1}, "labels has shape (4,), not (3,)"),
        ({"visits": 1}, "labels is missing"),
        ({"labels": np.zeros(3), "visits": 1, "rows": np.zeros(9)}, "rows is unexpected"),
        ({"labels": "all", "visits": 1}, "must be a number, a NumPy array"),
    ],
)
def test_a_wrong_upload_fails_its_client_and_leaves_its_state(federation, send, words):
    class Wrong(Census):
        def train(self, client):
            super().train(client)
            if len(client.data) == SIZES[1]:
                client.send = send

    fed = federation(own_app(Wrong()), fleet.program(), algorithm=Wrong())
    record = fed.run_round()
    assert record.participants == (0, 2)
    assert words in record.failures[0].reason
    assert (len(fed.context(0).state), len(fed.context(1).state)) == (1, 0)


def test_the_server_screens_an_upload_too(federation):
    def spoil(content):
        arrays = messages.read_arrays(content)
        messages.write_arrays(content, arrays | {"fedet/length": np.array([np.inf])})

    app, mod = fleet.app(), fleet.on_node(1, spoil)
    fed = federation(lambda *both: mod(*both, app), fleet.program(), algorithm=FedNova())
    assert "non-finite values in fedet/length" in fed.run_round().failures[0].reason


@pytest.mark.parametrize(
    ("app", "algorithm", "words"),
    [
        (fleet.app(), Census(), "cannot run Census"),
        (own_app(Ditto()), Scaffold(), "runs Scaffold, but this client has Ditto"),
        (own_app(Census()), None, "has a server half, and the server runs none"),
        (fleet.pytorch_app(mlp, PARTS, legacy=False), Ditto(), "did not run Ditto"),
    ],
)
def test_a_client_that_cannot_run_the_algorithm_says_so(federation, app, algorithm, words):
    record = federation(app, fleet.program(), algorithm=algorithm).run_round()
    assert not record.updated
    assert words in record.failures[0].reason


def test_a_stock_client_app_runs_only_an_algorithm_that_sends_nothing(federation):
    def client_fn(context):
        return fedet.ExecuTorchClient(fleet.program(), PARTS[context.node_id]).to_client()

    def first_round(algorithm):
        options = {"algorithm": algorithm, "strategy": legacy.FedAvg()}
        return federation(ClientApp(client_fn=client_fn), fleet.program(), **options).run_round()

    assert first_round(Ditto()).participants == (0, 1, 2)
    assert "only fedet.client_app can protect" in first_round(Scaffold()).failures[0].reason


def test_workers_give_the_same_bits():
    options = {"rounds": 3, "algorithm": Scaffold(), "config": {"lr": 0.1}}
    one, two = (fleet.simulate(workers=count, **options) for count in (1, 2))
    assert_same(one.state_dict, two.state_dict)
    assert_close(one.state_dict, fleet.simulate(**options).state_dict)


def test_an_algorithm_can_step_by_itself_from_the_full_gradient():
    class FedSGD(fedet.Algorithm):
        def train(self, client):
            client.weights = client.start - client.options["lr"] * client.gradients()

    pooled = tuple(np.concatenate(part) for part in zip(*PARTS, strict=True))
    trainer = fedet.Trainer(fleet.program())
    trainer.fit(pooled, lr=0.1, epochs=2, accumulate=100)
    assert_close(fleet.simulate(algorithm=FedSGD()).state_dict, trainer.state_dict())


def test_an_algorithms_own_optimiser_replaces_the_configs():
    class Signs(fedet.Algorithm):
        def train(self, client):
            client.fit(transform=optim.sgd(0.3), steps=1)

    config = IN_ORDER | {"momentum": 0.9, "local-epochs": 4}
    result = fleet.simulate(PARTS[:1], rounds=1, algorithm=Signs(), config=config)
    first = tuple(array[: fleet.BATCH] for array in PARTS[0])
    assert_close(result.state_dict, fleet.train(mlp(), first, lr=0.3))


def test_a_server_half_that_makes_a_nan_costs_its_round_and_no_state(federation):
    class Once(Scaffold):
        def update(self, server):
            super().update(server)
            server.state["updates"] = server.state.get("updates", 0) + 1
            if server.round == 1:
                server.weights *= np.nan
            assert server.state["updates"] == 1

    fed = federation(own_app(Once()), fleet.program(), algorithm=Once())
    assert [fed.run_round().updated for _ in range(2)] == [False, True]


@FAMILIES
def test_a_mod_sees_the_same_messages_with_and_without_secagg(family):
    def seen_by_a_mod(**options):
        seen = []

        def mod(request, context, call_next):
            seen.append({key: dict(record) for key, record in request.content.items()})
            for record in seen[-1].values():
                record.pop("fedet-rows", None)  # A masked update is always whole.
                record.pop("fedet-run", None)
            reply = call_next(request, context)
            seen.append({key: list(record) for key, record in reply.content.items()})
            return reply

        fleet.simulate(rounds=1, strategy=family.FedAvg(), mods=[mod], **options)
        return seen

    assert seen_by_a_mod(secagg=fedet.SecAgg()) == seen_by_a_mod()


def add_records(request, context, call_next):
    reply = call_next(request, context)
    reply.content["note"] = ConfigRecord({"node": context.node_id})
    reply.content["histogram"] = MetricRecord({"bins": [1, 2]})
    return reply


def test_a_strategy_sees_every_record_of_a_reply():
    seen = []

    class Reader(message.FedAvg):
        def aggregate_train(self, number, replies):
            replies = list(replies)
            seen.extend(
                (
                    r.content["note"]["node"],
                    r.content.pop("histogram")["bins"],
                    r.content["fedet"]["steps"],
                )
                for r in replies
            )
            return super().aggregate_train(number, replies)

    fleet.simulate(rounds=1, strategy=Reader(), mods=[add_records])
    assert seen == [(0, [1, 2], 2), (1, [1, 2], 3), (2, [1, 2], 5)]


def test_a_mods_own_arrays_do_not_leave_beside_a_protected_update():
    def smuggle(request, context, call_next):
        reply = call_next(request, context)
        reply.content["more"] = to_record({"x": np.ones(3)})
        return reply

    words = "would leave with no mask, clipping or noise"
    with pytest.raises(fedet.FedetError, match=words):
        fleet.simulate(mods=[smuggle], secagg=fedet.SecAgg())
    noised = fleet.simulate(mods=[smuggle], local_dp=fedet.LocalDP(clipping_norm=1, epsilon=1))
    assert words in noised.history[0].notes[0]
