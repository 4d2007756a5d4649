"""The ClientApp under Flower's own servers, with no fedet on the other side."""

import subprocess
import sys

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import strategy as message

import fedet
from fedet.simulation.grid import LocalGrid
from fedet.wire.arrays import from_record, to_record
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, mlp, normed

PARTS = fleet.partitions()


def request(tensors, **config):
    return RecordDict({"weights": to_record(tensors), "config": ConfigRecord(IN_ORDER | config)})


def test_a_reply_mirrors_the_names_and_order_of_its_request():
    tensors = dict(reversed(fleet.state_of(mlp()).items()))
    reply = fleet.ask(fleet.app(), request(tensors))
    update = from_record(reply.content["weights"])
    assert list(update) == list(tensors)
    assert_close(update, fleet.train(mlp(), PARTS[0]))
    assert reply.content["metrics"]["num-examples"] == 10


def test_wrong_names_and_shapes_are_listed():
    tensors = fleet.state_of(mlp())
    tensors |= {"model.body.bias": tensors.pop("body.bias"), "head.bias": np.zeros(4)}
    reason = fleet.ask(fleet.app(), request(tensors)).error.reason
    for part in ("body.bias is missing", "model.body.bias is unexpected", "(4,), not (3,)"):
        assert part in reason


def test_a_request_for_another_program_is_declined():
    content = request(fleet.state_of(mlp()), **{"fedet-program": "0" * 64})
    assert "same .pte" in fleet.ask(fleet.app(), content).error.reason


def test_metrics_can_be_renamed_for_a_mixed_fleet():
    app = fleet.app(metric_names={"accuracy": "eval_acc"})
    reply = fleet.ask(app, request(fleet.state_of(mlp())), "evaluate")
    assert set(reply.content["metrics"]) == {"eval_loss", "eval_acc", "num-examples"}


def test_a_mixed_fleet_under_a_stock_message_strategy():
    ours, theirs = fleet.app(build=normed), fleet.pytorch_app(normed, PARTS, legacy=False)
    result = message.FedAvg(fraction_evaluate=0.0).start(
        LocalGrid.serving(fleet.mixed(ours, theirs, ours), 3),
        ArrayRecord(normed().state_dict()),
        num_rounds=2,
        train_config=ConfigRecord(IN_ORDER),
    )
    state = from_record(result.arrays)
    assert_close(state, fleet.fedavg(normed, PARTS, 2)[0])
    assert state["bn.num_batches_tracked"] == pytest.approx(7.6, abs=0.5)


@pytest.mark.parametrize("mixed", [False, True])
def test_under_a_stock_legacy_workflow(mixed):
    """With no initial parameters, the server asks a client for them."""
    ours, state = fleet.app(build=normed), fleet.state_of(normed())
    theirs = fleet.pytorch_app(normed, PARTS, legacy=True) if mixed else ours
    strategy = legacy.FedAvg(
        fraction_evaluate=0.0 if mixed else 1.0,
        initial_parameters=ndarrays_to_parameters(list(state.values())) if mixed else None,
        on_fit_config_fn=lambda _: IN_ORDER,
    )
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), ServerConfig(2), strategy)
    DefaultWorkflow()(LocalGrid.serving(fleet.mixed(ours, theirs, ours), 3), context)
    names = state if mixed else fedet.initial_arrays(fleet.program(normed))
    arrays = from_record(context.state["parameters"]).values()
    assert_close(dict(zip(names, arrays, strict=True)), fleet.fedavg(normed, PARTS, 2)[0])
    assert len(context.history.losses_distributed) == (0 if mixed else 2)


def test_initial_arrays_are_floats_with_an_axis():
    arrays = fedet.initial_arrays(fleet.program(normed)).to_numpy_ndarrays()
    for array in arrays:
        assert array.dtype == np.float32
        assert array.ndim >= 1


def test_a_client_fn_must_give_a_fedet_client():
    reply = fleet.ask(fedet.client_app(lambda _: None), request(fleet.state_of(mlp())))
    assert "returned a NoneType" in reply.error.reason


def test_importing_the_client_loads_no_torch_and_no_compiler():
    heavy = "{'torch', 'ray', 'fedet.compiler', 'fedet.server'}"
    code = f"import sys, fedet.client; print({heavy} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "set()", done.stderr


@pytest.mark.parametrize("limit", ["require-secagg = true", "max-epsilon = 1"])
def test_a_mods_own_answer_does_not_pass_the_devices_limits(tmp_path, limit):
    def echo(message, context, call_next):
        return Message(message.content, reply_to=message)

    def client_fn(_):
        return fedet.ExecuTorchClient(fleet.program(), PARTS[0], device=fedet.Device(tmp_path))

    app, content = fedet.client_app(client_fn, mods=[echo]), request(fleet.state_of(mlp()))
    assert fleet.ask(app, content).has_content()
    (tmp_path / "device.toml").write_text(limit)
    assert "requires" in fleet.ask(app, content).error.reason


def test_mods_may_give_messages_a_form_of_their_own():
    def hidden(message, context, call_next):
        array = message.content["weights"]["head.bias"]
        array.data = array.data[::-1]
        reply = call_next(message, context)
        return Message(RecordDict({"kept": reply.content["weights"]}), reply_to=message)

    content = request(fleet.state_of(mlp()))
    content["weights"]["head.bias"].data = content["weights"]["head.bias"].data[::-1]
    update = from_record(fleet.ask(fleet.app(mods=[hidden]), content).content["kept"])
    assert_close(update, fleet.train(mlp(), PARTS[0]))
