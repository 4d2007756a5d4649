import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message
from torch import nn

import fedet
from fedet import StateError
from fedet.algorithms import FedBuff, Scaffold
from fedet.testing import Federation
from fedet.wire import messages, packing, rows
from fedet.wire.arrays import to_record
from tests import fleet

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(2000, 2, 3)).astype(np.float32)
PARTS = [(RNG.integers(2000, size=(n, 2)), RNG.integers(3, size=n)) for n in (5, 8, 11)]
DENSE = 2000 * 6 * 4


def sent(before, after):
    reply = RecordDict({"arrays": to_record(rows.shrunk(before, after))})
    return packing.unpack(packing.pack(reply))


def bits(tensors):
    return [(name, a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()]


def test_every_bit_arrives_and_only_the_rows_that_differ_travel():
    table = TABLE.copy()
    table[[3, 4, 5], 0, 0] = 0.0, np.nan, np.nan
    before = {
        "table": table,
        "columns": np.asfortranarray(TABLE),
        "bias": TABLE.ravel(),
        "frozen": TABLE,
        "upload": np.broadcast_to(np.float32(0), TABLE.shape),
        "layer": TABLE,
        "half": TABLE.astype(np.float16),
    }
    after = {name: array.copy() for name, array in before.items()}
    after["table"][[0, 3, 5, -1], 0, 0] = 1, -0.0, -np.nan, np.inf
    for name in ("columns", "bias", "upload"):
        after[name][7] = 1
    after["layer"][:, 0, 0] += 1
    reply = sent(before, after)
    assert bits(rows.expanded(before, messages.read_arrays(reply))) == bits(after)
    sizes = [len(array.data) for array in reply["arrays"].values()]
    assert sizes == [4 + 4 * 28, 4 + 28, 4 + 8, 4, 4 + 28, 128 + DENSE, 128 + DENSE // 2]


def indices(*values):
    return lambda a: {"data": bytes(a.data[:4]) + np.array(values, "<u4").tobytes() + a.data[12:]}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (indices(1, 2000), "index 2000, and the array has 2000 rows"),
        (indices(1, 1), "repeated or out of order"),
        (indices(2**32 - 1, 1), "repeated or out of order"),
        (lambda a: {"data": a.data[:-4]}, "not a whole number of rows"),
        (lambda a: {"data": b""}, "not a whole number of rows"),
        (lambda a: {"data": bytes(4) + a.data[4:]}, "other values than those that were sent"),
        (lambda a: {"shape": (10**12, 6)}, r"not float32 \(2000, 2, 3\)"),
        (lambda a: {"dtype": "float16"}, "they are of float16"),
        (lambda a: {"stype": "fedet.rows.v2"}, "Upgrade fedet"),
    ],
)
def test_malformed_rows_are_refused(damage, cause):
    after = TABLE.copy()
    after[:2] = 0
    reply = sent({"table": TABLE}, {"table": after})
    vars(reply["arrays"]["table"]).update(damage(reply["arrays"]["table"]))
    with pytest.raises(StateError, match=cause):
        rows.expanded({"table": TABLE}, messages.read_arrays(reply))


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(2000, 6), nn.Flatten(), nn.Linear(12, 3))
    return fedet.export(model, nn.CrossEntropyLoss(), tuple(map(torch.tensor, PARTS[1])))


def client_app(program, **options):
    return fedet.client_app(
        lambda context: fedet.ExecuTorchClient(program, PARTS[context.node_id]), **options
    )


def unoffered(app):
    """`app` as a client that knows nothing of rows."""

    def answer(request, context):
        for record in request.content.config_records.values():
            del record["fedet-rows"]
        return app(request, context)

    return answer


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"strategy": message.FedMedian()},
        lambda: {"strategy": legacy.FedAvg(), "algorithm": Scaffold()},
        lambda: {"strategy": FedBuff(buffer=2, concurrency=3)},
    ],
    ids=["message", "legacy with uploads", "stale"],
)
def test_a_run_ends_as_with_dense_uploads(program, options):
    def halve(request, context, call_next):
        tensors = messages.read_arrays(request.content)
        first = next(iter(tensors))
        tensors[first] = np.concatenate([tensors[first][:1] / 2, tensors[first][1:]])
        messages.write_arrays(request.content, tensors)
        reply = call_next(request, context)
        assert messages.read_arrays(reply.content)[first].shape == (2000, 6)
        return reply

    app = client_app(program, mods=[halve])
    small, dense = (Federation(each, program, **options()) for each in (app, unoffered(app)))
    for _ in range(3):
        ours, theirs = small.run_round(), dense.run_round()
        assert ours.updated
        assert not ours.failures
        assert bits(ours.after) == bits(theirs.after)
        assert ours.bytes_up < theirs.bytes_up / 15


def test_bad_rows_fail_only_their_client(program):
    def renaming(request, context):
        reply = app(request, context)
        reply.content["arrays"]["other"] = reply.content["arrays"].pop("0.weight")
        return reply

    app = client_app(program)
    record = Federation(fleet.mixed(app, renaming, unoffered(app)), program).run_round()
    assert record.participants == (0, 2)
    assert "rows of the array 'other' do not fit" in record.failures[0].reason


@pytest.mark.filterwarnings("ignore:The DP wrapper's noise")
def test_an_update_is_dense_under_dp_and_for_a_stock_server(program):
    app = client_app(program)
    noising = message.DifferentialPrivacyServerSideFixedClipping(message.FedAvg(), 0.1, 1.0, 3)
    assert Federation(app, program, strategy=noising).run_round().bytes_up > 3 * DENSE
    for config in ({}, {"fedet-rows": rows.VERSION, "clipping_norm": 1e6}):
        request = {"arrays": fedet.initial_arrays(program), "config": ConfigRecord(config)}
        reply = fleet.ask(app, RecordDict(request))
        assert reply.content["arrays"]["0.weight"].numpy().shape == (2000, 6)
