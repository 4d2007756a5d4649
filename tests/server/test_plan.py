"""What cannot work is refused before any client is asked."""

import pytest
from flwr.serverapp.strategy import FedAvg, FedMedian, FedProx

import fedet
from fedet.algorithms import Statistics
from tests import fleet

X, Y = fleet.examples(20)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"personal": 3}, "personal is 3"),
        ({"on_round": "log"}, "on_round is 'log'"),
        ({"run_dir": 3}, "run_dir is 3"),
        ({"run_dir": f"{__file__}/run"}, "Cannot write in the run_dir"),
        ({"compression": Y}, "compression is array"),
        ({"resume": "no"}, "resume must be True or False"),
        ({"config": [("lr", 0.1)]}, "must be a dict"),
        ({"config": lambda _: 0.1}, "must be a dict"),
        ({"config": {"lr": -1}}, "lr must be"),
        ({"config": lambda _: {"epochs": 0}}, "local-epochs must be"),
        ({"config": {"batch-size": 9}}, "batch-size must be a whole number from 1 to 8"),
        ({"config": {"nesterov": True}}, "nesterov needs momentum"),
        ({"config": {"fedet-compression": "int8"}}, "only fedet sets"),
        ({"config": lambda _: {"Fedet_mine": 1}}, "only fedet sets"),
        ({"test": (X[:, :3], Y)}, "shape"),
        ({"test": (X, Y), "metrics": [len]}, "metrics must map"),
        ({"test": (X, Y), "metrics": {"f1": lambda outputs: 1}}, "Metric 'f1' failed"),
    ],
)
def test_a_bad_option_costs_no_round(federation, options, text):
    asked = []

    def app(message, context):
        asked.append(message)
        return fleet.app()(message, context)

    with pytest.raises(fedet.FedetError, match=text):
        federation(app, fleet.program(), **options).run_round()
    assert not asked


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"strategy": FedProx(), "config": {"proximal-mu": 0.1}}, r"strategy sends 0\.0"),
        ({"metrics": {"one": lambda *_: 1}}, "metrics="),
    ],
)
def test_an_option_without_effect_is_refused(federation, options, text):
    with pytest.raises(fedet.ConfigError, match=text):
        federation(fleet.app(), fleet.program(), personal=None, **options).run_round()


class Starting(FedAvg):
    def start(self, *arguments):
        return super().start(*arguments)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"strategy": Starting()}, "a start of its own"),
        ({"personal": "head.*", "test": (X, Y)}, "no noise protects"),
        ({"algorithm": Statistics(low=-9, high=9)}, "takes one round"),
    ],
)
def test_a_run_that_would_not_be_as_asked_is_refused(options, text):
    private = fedet.central_dp(clients=3, clipping_norm=1, noise_multiplier=1)
    with pytest.raises(fedet.ConfigError, match=text):
        fleet.simulate(**{"strategy": private} | options)


def test_a_clients_own_weight_is_refused_where_the_rule_has_none():
    class Weighing(fedet.Algorithm):
        def train(self, client):
            client.fit()
            client.weight = 2

    with pytest.raises(fedet.FedetError, match="FedMedian has no weights"):
        fleet.simulate(rounds=1, strategy=FedMedian(), algorithm=Weighing())
