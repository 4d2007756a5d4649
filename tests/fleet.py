"""The tiny models, data and plain PyTorch clients that the federation's tests share."""

import functools
from collections import OrderedDict

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from torch import nn

import fedet
from fedet.simulation.grid import LocalGrid

BATCH = 8
IN_ORDER = {"lr": 0.1, "shuffle": False}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(body=nn.Linear(4, 8), relu=nn.ReLU(), head=nn.Linear(8, 3)))


def normed():
    """A model with every kind of entry: frozen, tied, running statistics and a counter."""
    torch.manual_seed(0)
    layers = OrderedDict(
        frozen=nn.Linear(4, 4).requires_grad_(False),
        first=nn.Linear(4, 4),
        bn=nn.BatchNorm1d(4),
        act=nn.Tanh(),
        tied=nn.Linear(4, 4),
        head=nn.Linear(4, 3),
    )
    layers["tied"].weight = layers["first"].weight
    return nn.Sequential(layers)


@functools.cache
def program(build=mlp):
    x, y = examples(BATCH)
    return fedet.export(build(), nn.CrossEntropyLoss(), (torch.tensor(x), torch.tensor(y)))


def examples(count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return x, x[:, :3].argmax(axis=1)


def partitions(*sizes):
    return [examples(size, seed) for seed, size in enumerate(sizes or (10, 19, 36), start=1)]


def state_of(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def train(model, data, *, epochs=1, mu=0.0, **sgd):
    """The plain PyTorch loop over rows in order, with the proximal term of Li et al. (2020)."""
    x, y = map(torch.tensor, data)
    anchors = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), **{"lr": IN_ORDER["lr"], **sgd})
    for _ in range(epochs):
        for xs, ys in zip(x.split(BATCH), y.split(BATCH), strict=True):
            optimizer.zero_grad()
            drift = sum(
                (parameter - anchor).square().sum()
                for parameter, anchor in zip(model.parameters(), anchors, strict=True)
            )
            (nn.functional.cross_entropy(model(xs), ys) + mu / 2 * drift).backward()
            optimizer.step()
    return state_of(model)


def loaded(build, state):
    model = build()
    model.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    return model


def fedavg(build, parts, rounds, *, personal=(), **options):
    """FedAvg in plain PyTorch. Returns the global state, and each client's personal tensors."""
    state, own = state_of(build()), [{} for _ in parts]
    sizes = [len(y) for _, y in parts]
    for _ in range(rounds):
        states = [
            train(loaded(build, state | kept), data, **options)
            for kept, data in zip(own, parts, strict=True)
        ]
        own = [{name: trained[name] for name in personal} for trained in states]
        for name in state.keys() - set(personal):
            mean = np.average([trained[name] for trained in states], axis=0, weights=sizes)
            state[name] = np.asarray(mean)
    return state, own


def assert_close(actual, expected, tolerance=1e-5):
    """Each float tensor of `actual` is that of `expected`."""
    assert actual
    for name, array in actual.items():
        if not name.endswith("num_batches_tracked"):
            np.testing.assert_allclose(array, expected[name], rtol=0, atol=tolerance, err_msg=name)


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in actual.items():
        np.testing.assert_array_equal(array, expected[name], err_msg=name)


def simulate(parts=None, build=mlp, **options):
    options = {"rounds": 2, "config": IN_ORDER, "progress": False, "workers": 0} | options
    return fedet.simulate(program(build), partitions() if parts is None else parts, **options)


def app(parts=None, build=mlp, *, personal=(), **options):
    parts = partitions() if parts is None else parts

    def client_fn(context):
        data = parts[context.node_config["partition-id"]]
        return fedet.ExecuTorchClient(program(build), data, data, personal=personal)

    return fedet.client_app(client_fn, **options)


def ask(client_app, content, kind="train"):
    """Node 0's reply to one message."""
    grid = LocalGrid.serving(client_app, 1)
    (reply,) = grid.send_and_receive([Message(content, 0, kind)])
    return reply


def on_node(node, change):
    """A mod that lets `change(content)` alter the training replies of one node."""

    def mod(message, context, call_next):
        reply = call_next(message, context)
        if context.node_id == node and message.metadata.message_type == "train":
            change(reply.content)
        return reply

    return mod


def pytorch_app(build, parts, *, legacy, mods=None):
    """An ordinary Flower client that trains with PyTorch and knows nothing of fedet."""

    class Client(NumPyClient):
        def __init__(self, data):
            self.data = data

        def fit(self, parameters, config):
            model = loaded(build, dict(zip(build().state_dict(), parameters, strict=True)))
            return list(train(model, self.data).values()), len(self.data[1]), {}

    def client_fn(context: Context):
        return Client(parts[context.node_config["partition-id"]]).to_client()

    if legacy:
        return ClientApp(client_fn=client_fn, mods=mods)
    message_app = ClientApp()

    @message_app.train()
    def _(message, context):
        data, model = parts[context.node_config["partition-id"]], build()
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        train(model, data)
        metrics = MetricRecord({"train_loss": 1.0, "num-examples": len(data[1])})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    return message_app


def mixed(*apps):
    """One app for each node."""
    return lambda message, context: apps[context.node_id](message, context)


def metric_record(reply):
    """The record that holds a training reply's metrics, in either API."""
    return reply["fitres.metrics" if "fitres.metrics" in reply else "metrics"]


def write_count(reply, count):
    if "fitres.num_examples" in reply:
        reply["fitres.num_examples"] = MetricRecord({"num_examples": count})
    else:
        reply["metrics"]["num-examples"] = count
