import subprocess
import sys

import pytest
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, mlp

PARTS = fleet.partitions()


def test_updates_are_each_clients_change_by_name(federation):
    fed = federation(fleet.app(), fleet.program(), strategy=legacy.FedAvg(), config=IN_ORDER)
    record = fed.run_round()
    for client, data in enumerate(PARTS):
        trained = fleet.train(mlp(), data)
        expected = {name: array - record.before[name] for name, array in trained.items()}
        assert list(record.updates[client]) == list(expected)
        assert_close(record.updates[client], expected)


@pytest.mark.parametrize("kind", ["message", "legacy", "compressed", "pytorch"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("offline", "No reply"),
        ("drop", "No reply"),
        ("late", "No reply"),
        ("crash", "RuntimeError"),
        ("nan", "non-finite values in body.weight"),
        ("wrong-shape", "body.weight has shape"),
        ("no-data", "num-examples is 0"),
    ],
)
def test_a_fault_strikes_its_client_in_its_round(federation, kind, fault, reason):
    fed = federation(
        fleet.pytorch_app(mlp, PARTS, legacy=False) if kind == "pytorch" else fleet.app(),
        fleet.program(),
        strategy=(legacy if kind == "legacy" else message).FedAvg(),
        compression="int8" if kind == "compressed" else None,
    )
    fed.fail(1, fault, round=2)
    rounds = [fed.run_round() for _ in range(3)]
    assert [record.participants for record in rounds] == [(0, 1, 2), (0, 2), (0, 1, 2)]
    assert reason in rounds[1].failures[0].reason


def test_a_late_client_has_trained_and_a_dropped_one_has_not(federation):
    fed = federation(fleet.app(personal="head.*"), fleet.program(), personal="head.*")
    fed.fail(0, "late")
    fed.fail(1, "drop")
    fed.run_round()
    assert [len(fed.context(client).state) for client in range(3)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("client", "fault", "number", "text"),
    [(0, "melt", 1, "not one of"), (3, "drop", 1, "client"), (0, "drop", 0, "round")],
)
def test_a_fault_that_could_never_strike_is_refused(federation, client, fault, number, text):
    with pytest.raises(fedet.ConfigError, match=text):
        federation(fleet.app(), fleet.program()).fail(client, fault, round=number)


def test_on_round_sees_each_round_and_it_or_rounds_can_end_the_run(federation):
    seen = []
    stopped = federation(
        fleet.app(), fleet.program(), on_round=lambda record: seen.append(record) or len(seen) == 2
    )
    for fed in (stopped, federation(fleet.app(), fleet.program(), rounds=2)):
        assert [fed.run_round(), fed.run_round()] == seen
        with pytest.raises(fedet.FedetError, match="ended with round 2"):
            fed.run_round()


def test_the_parity_checker_is_on_offer(check_parity):
    from fedet import compiler, testing

    assert check_parity is testing.check_parity is compiler.check_parity


def test_the_plugin_adds_no_heavy_import_to_pytests_start():
    code = (
        "import sys, pytest; before = set(sys.modules); import fedet.testing.plugin; "
        "print({name.split('.')[0] for name in set(sys.modules) - before})"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.stdout.strip() == "{'fedet'}", done.stderr
