import numpy as np
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import strategy as message

import fedet
from fedet.privacy.masks import Masked
from fedet.simulation.grid import LocalGrid
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, mlp
from tests.privacy.test_secagg import constant_app, plain_requests

PARTS = fleet.partitions(10, 19, 36, 12)
SECAGG = fedet.SecAgg()
STEP = "secaggplus_configs"
VALUES = sum(array.size for array in fleet.state_of(mlp()).values())


def watched(app, sent, change=lambda step: None):
    """`app`, behind a server that may `change` each step. Masked updates are put in `sent`."""

    def answer(request, context):
        change(request.content[STEP])
        reply = app(request, context)
        if reply.has_content() and "masked_params" in reply.content[STEP]:
            sent[context.node_id] = reply.content[STEP]["masked_params"]
        return reply

    return answer


@pytest.fixture(params=["code", "device.toml", "own device"])
def insisting(request, tmp_path):
    """An app that requires strong masks, in each of the ways to say so."""
    if request.param == "code":
        return fleet.app(PARTS, require_strong_masks=True)
    (tmp_path / "device.toml").write_text("require-strong-masks = true")
    own = fedet.Device(tmp_path) if request.param == "own device" else None
    app = fedet.client_app(
        lambda context: fedet.ExecuTorchClient(fleet.program(), PARTS[context.node_id], device=own)
    )

    def on_device(request, context):
        context.node_config["fedet-device"] = str(tmp_path)
        return app(request, context)

    return app if own else on_device


def test_four_bytes_a_value_travel_and_the_mean_is_fedavgs(federation, insisting):
    sent = {}
    fed = federation(watched(insisting, sent), fleet.program(), secagg=SECAGG, config=IN_ORDER)
    assert_close(fed.run_round().after, fleet.fedavg(mlp, PARTS[:3], 1)[0], 1e-4)
    assert [list(map(len, parts)) for parts in sent.values()] == [[4 * (VALUES + 1), 64]] * 3


def test_each_round_has_new_masks_over_all_32_bits(federation):
    sent, seen = {}, []
    fed = federation(watched(constant_app([5] * 3, [0] * 3), sent), fleet.program(), secagg=SECAGG)
    for _ in range(2):
        record = fed.run_round()
        seen += [parts[0] for parts in sent.values()]
    fleet.assert_same(record.after, record.before)
    words = np.frombuffer(b"".join(seen), "<u4")
    assert len(set(words)) >= len(words) - 1
    shares = np.unpackbits(words.view(np.uint8)).reshape(-1, 32).mean(axis=0)
    assert np.abs(shares - 0.5).max() < 0.15


def test_a_mask_is_chacha20_under_the_whole_secret():
    def mask(secret):
        total = Masked(np.zeros(70_001, "<u4"))
        total.add_mask(secret, negative=False)
        return total.words

    secret = bytes(range(32))
    key = HKDF(hashes.SHA256(), 32, None, b"fedet-masks chacha20.v2").derive(secret)
    stream = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(280_004))
    assert mask(secret).tobytes() == stream
    # Flower's seed is the XOR of a secret's words, which their order does not change.
    assert np.mean(mask(secret) == mask(secret[4:] + secret[:4])) < 1e-3


@pytest.mark.parametrize("sign", [1, -1])
def test_clients_at_the_end_of_the_range_do_not_overflow(federation, sign):
    secagg = fedet.SecAgg(shares=3, threshold=2, max_examples=64)
    app = constant_app([64] * 9, [sign * 7.99999] * 9)
    record = federation(app, fleet.program(), clients=9, secagg=secagg).run_round()
    expected = {name: array + sign * 7.99999 for name, array in record.before.items()}
    assert_close(record.after, expected, secagg.error_bound(64, clients=9) + 1e-6)


def test_a_change_below_one_step_is_kept_on_average():
    before, after = {"w": np.zeros(100_000)}, {"w": np.full(100_000, -0.001)}
    steps = Masked.of(before, after, 1, {}, largest=1.0, top=100).words[1:].view("<i4")
    assert (set(steps), steps.mean()) == ({-1, 0}, pytest.approx(-0.1, abs=0.006))


def test_under_central_dp_the_rounding_follows_the_clipping_norm():
    """With the usual range, a step would be 1e-3 here, and rounding would outweigh the update."""
    options = {"clients": 3, "noise_multiplier": 1e-6, "clipping_norm": 1e-3}
    secagg = fedet.SecAgg(max_value=8000.0)
    masked = fleet.simulate(rounds=1, strategy=fedet.central_dp(**options), secagg=secagg)
    plain = fleet.simulate(rounds=1, strategy=fedet.central_dp(**options))
    assert_close(masked.state_dict, plain.state_dict, 2e-7)


def test_a_strategy_may_send_each_client_its_own_model(federation):
    class Shifting(message.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            for node in grid.get_node_ids():
                own = ArrayRecord()
                for name, array in arrays.items():
                    own[name] = type(array)(array.numpy() + node)
                yield Message(RecordDict({"arrays": own, "config": config}), node, "train")

    app = constant_app((10, 10, 20), (0, 0, 1))
    record = federation(app, fleet.program(), strategy=Shifting(), secagg=SECAGG).run_round()
    assert_close(record.after, {name: a + 1.75 for name, a in record.before.items()}, 1e-4)


def test_masks_that_do_not_cancel_give_no_model(federation):
    app = fleet.app()

    def spoiled(request, context):
        reply = app(request, context)
        if context.node_id == 0 and "masked_params" in reply.content[STEP]:
            reply.content[STEP]["masked_params"][0] = bytes(4 * (VALUES + 1))
        return reply

    record = federation(spoiled, fleet.program(), secagg=SECAGG).run_round()
    assert (record.updated, "do not cancel" in record.notes[0]) == (False, True)


def test_a_mixed_round_has_flowers_masks_and_loses_only_who_insists(federation, insisting):
    theirs, sent = fleet.pytorch_app(mlp, PARTS, legacy=True, mods=[secaggplus_mod]), {}
    app = watched(fleet.mixed(theirs, fleet.app(PARTS), insisting), sent)
    secagg = fedet.SecAgg(max_examples=64, flower_masks=True)  # Their mod quantises in float32.
    fed = federation(app, fleet.program(), strategy=legacy.FedAvg(), secagg=secagg, config=IN_ORDER)
    record = fed.run_round()
    assert (list(sent), "strong masks" in record.failures[0].reason) == ([0, 1], True)
    assert_close(record.after, fleet.fedavg(mlp, PARTS[:2], 1)[0], 1e-4)


@pytest.mark.filterwarnings("ignore:Client 0 cannot make")
@pytest.mark.parametrize("stage", ["setup", "collect_masked_vectors"])
@pytest.mark.parametrize("form", [None, "flower"])
def test_no_server_talks_a_client_down(federation, insisting, stage, form):
    def change(step):
        if step["stage"] == stage and step.pop("fedet-masks", None) and form:
            step["fedet-masks"] = form

    sent = {}
    fed = federation(watched(insisting, sent, change), fleet.program(), secagg=SECAGG)
    record = fed.run_round()
    assert (sent, ["strong masks" in f.reason for f in record.failures]) == ({}, [True] * 3)


def test_a_client_that_insists_answers_no_plain_request_and_no_stock_workflow(insisting):
    for content, kind in plain_requests()[:3]:
        assert "requires SecAgg+" in fleet.ask(insisting, content, kind).error.reason
    weights, sent = fedet.initial_arrays(fleet.program()).to_numpy_ndarrays(), {}
    strategy = legacy.FedAvg(
        initial_parameters=ndarrays_to_parameters(weights), fraction_evaluate=0
    )
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), ServerConfig(1), strategy)
    grid = LocalGrid.serving(watched(insisting, sent), 2)
    DefaultWorkflow(SecAggPlusWorkflow(1.0, 2))(grid, context)
    assert not sent


def test_a_device_that_requires_secagg_does_not_train_under_a_stock_app(tmp_path):
    device = fedet.Device(tmp_path, limits=fedet.Limits(require_secagg=True))

    def client_fn(context: Context):
        return fedet.ExecuTorchClient(fleet.program(), PARTS[0], device=device).to_client()

    reply = fleet.ask(ClientApp(client_fn), *plain_requests()[2])
    assert "requires SecAgg+" in reply.content["fitres.status"]["message"]


def test_a_neighbour_that_is_named_twice_is_refused():
    step = ConfigRecord({"stage": "collect_masked_vectors", "srcs": [1, 1]})
    assert "twice" in fleet.ask(fleet.app(), RecordDict({STEP: step})).error.reason


def test_by_default_a_client_that_has_only_flowers_masks_is_left_out(federation):
    theirs, sent = fleet.pytorch_app(mlp, PARTS, legacy=True, mods=[secaggplus_mod]), {}
    app = watched(fleet.mixed(fleet.app(PARTS), fleet.app(PARTS), theirs), sent)
    fed = federation(app, fleet.program(), strategy=legacy.FedAvg(), secagg=SECAGG, config=IN_ORDER)
    record = fed.run_round()
    assert (list(sent), [failure.client for failure in record.failures]) == ([0, 1], [2])
    assert_close(record.after, fleet.fedavg(mlp, PARTS[:2], 1)[0], 1e-4)
