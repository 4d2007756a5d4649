"""A simulation hands fedet's app its requests directly, and must give what messages would."""

import pytest
from flwr.app import Message
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from tests import fleet

PARTS = fleet.partitions()


def both(client=fedet.ExecuTorchClient, mods=(), strategy=message.FedAvg, **options):
    def client_fn(context):
        return client(fleet.program(), PARTS[context.node_id], algorithm=options.get("algorithm"))

    direct = fleet.simulate(3, client_fn=client_fn, mods=mods, strategy=strategy(), **options)
    app = fedet.client_app(client_fn, mods=mods)
    coded = fleet.simulate(3, client_app=app, strategy=strategy(), **options)
    assert direct.history == coded.history
    fleet.assert_same(direct.state_dict, coded.state_dict)
    return direct.history[-1]


def changing(change):
    return [fleet.on_node(node, change) for node in range(3)]


def test_a_list_in_the_config_is_each_clients_own():
    class Listing(message.FedAvg):
        def configure_train(self, number, arrays, config, grid):
            config["rates"] = [0.3, 0.2, 0.1]
            return super().configure_train(number, arrays, config, grid)

    class Popping(fedet.Algorithm):
        def train(self, client):
            client.fit(lr=client.config["rates"].pop())

    class Subclass(fedet.ExecuTorchClient):
        def fit(self, parameters, config):
            return super().fit(parameters, config | {"lr": config["rates"].pop()})

    assert both(strategy=Listing, algorithm=Popping()).updated
    assert both(Subclass, strategy=Listing).updated


def test_a_mods_metrics_reach_the_strategy_under_any_name():
    def change(content):
        metrics = content["metrics"]
        metrics.update({"steps": 2.5, "rows": metrics.pop("num-examples")})

    record = both(mods=changing(change), strategy=lambda: message.FedAvg(weighted_by_key="rows"))
    assert record.num_examples == 65
    assert record.strategy_metrics["train"]["steps"] == pytest.approx(2.5)


@pytest.mark.parametrize("family", [legacy, message], ids=["legacy", "message"])
@pytest.mark.parametrize(
    "metrics", [{"num-examples": 1.0}, {"steps": 2.5}, {"all": [1, 2]}], ids=str
)
def test_a_subclass_may_report_anything(family, metrics):
    class Subclass(fedet.ExecuTorchClient):
        def fit(self, parameters, config):
            arrays, count, own = super().fit(parameters, config)
            return arrays, count, own | (metrics if count == 10 else {})

    assert both(Subclass, strategy=family.FedAvg).participants[-2:] == (1, 2)


def test_a_strategy_may_name_the_default_action():
    class Naming(message.FedAvg):
        def configure_train(self, *arguments):
            sent = super().configure_train(*arguments)
            return [Message(m.content, m.metadata.dst_node_id, "train.default") for m in sent]

    assert both(mods=changing(len), strategy=Naming).participants == (0, 1, 2)


def test_a_count_that_is_no_number_fails_only_its_client_in_simulated_time():
    def spoilt(request, context):
        mod = fleet.on_node(0, lambda content: fleet.write_count(content, [3]))
        return mod(request, context, fleet.pytorch_app(fleet.mlp, PARTS, legacy=False))

    assert fleet.simulate(3, client_app=spoilt, speeds=10).history[0].participants == (1, 2)
