"""Models as users bring them: each trains as in PyTorch, or is refused with the true reason."""

import copy
import random
import warnings

import numpy as np
import opacus
import pandas
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torchao import quantization as torchao
from torchao.quantization import qat

import fedet
from tests.compiler.support import Lambda

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
torch.manual_seed(0)
X, Y = torch.randn(4, 8), torch.randint(0, 3, (4,))
QAT = qat.QATConfig(weight_config=qat.IntxFakeQuantizeConfig(torch.int8, "per_channel"))
ANY_ROWS = ({0: torch.export.Dim("rows")},)


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def changed(change, model=None):
    model = model or mlp()
    change(model)
    return model


def around(base, dtype=torch.float32):
    """A frozen ``base`` between two trainable layers."""
    layers = {"first": nn.Linear(8, 8), "base": base.requires_grad_(False), "last": nn.Linear(3, 3)}
    return Lambda(lambda m, x: m.last(m.base(m.first(x).to(dtype)).float()), **layers)


def quantised(config, dtype=torch.float32):
    model = around(mlp().to(dtype), dtype)
    torchao.quantize_(model.base, config)
    return model


def observed():
    model = ao.QuantWrapper(mlp())
    model.qconfig = ao.get_default_qat_qconfig("x86")
    return changed(lambda m: m(X), ao.prepare_qat(model))


def under_inference_mode():
    with torch.inference_mode():
        return mlp()


def export(model, loss=F.cross_entropy):
    return fedet.export(model, loss, (X, Y), optimize=False)


def assert_a_step_is_pytorchs(model, loss=F.cross_entropy, tolerance=1e-5):
    """The oracle is the user's own object, run afterwards with no help from fedet."""
    trainer = fedet.Trainer(export(model, loss))
    expected = loss(model(X), Y)
    expected.backward()
    assert trainer.forward_backward(X, Y) == pytest.approx(expected.item(), abs=tolerance)
    parameters = dict(model.named_parameters())
    for name, gradient in trainer.named_gradients().items():
        np.testing.assert_allclose(gradient, parameters[name].grad, atol=tolerance)
    fedet.apply_state(model, trainer.state_dict())
    return trainer


TRAINED = {
    "DataParallel": lambda: nn.DataParallel(mlp(nn.BatchNorm1d(8))),
    "compiled": lambda: torch.compile(mlp(), backend="eager"),
    "compiled in place": lambda: changed(lambda m: m[0].compile(backend="eager")),
    "pruned": lambda: changed(lambda m: prune.l1_unstructured(m[0], "weight", 0.5)),
    "weight_norm": lambda: changed(lambda m: nn.utils.weight_norm(m[0])),
    "spectral_norm": lambda: changed(lambda m: parametrizations.spectral_norm(m[0])),
    "forward hook": lambda: changed(lambda m: m[0].register_forward_hook(lambda *a: a[2] * 2)),
    "backward hook": lambda: changed(
        lambda m: m[1].register_full_backward_hook(lambda _, grads, __: (-grads[0],))
    ),
    "gradient hook": lambda: changed(lambda m: m[0].weight.register_hook(torch.triu)),
    "fx": lambda: torch.fx.symbolic_trace(mlp(nn.BatchNorm1d(8))),
    "exported": lambda: torch.export.export(mlp(), (X,), dynamic_shapes=ANY_ROWS).module(),
    "exported for one size": lambda: torch.export.export(mlp(nn.Dropout()).eval(), (X,)).module(),
    "int8 weights": lambda: quantised(torchao.Int8WeightOnlyConfig()),
    "torchao's QAT": lambda: changed(lambda m: torchao.quantize_(m, QAT)),
    "torch.ao's QAT": lambda: observed().apply(ao.disable_observer),
    "made for inference": lambda: nn.Sequential(
        under_inference_mode().requires_grad_(False), nn.Linear(3, 3)
    ),
}


@pytest.mark.parametrize("kind", TRAINED)
def test_a_model_that_another_tool_has_handled_trains(kind):
    torch.manual_seed(0)
    assert_a_step_is_pytorchs(TRAINED[kind]())


HALVED = {
    "bfloat16": lambda: around(mlp(nn.LayerNorm(8)).bfloat16(), torch.bfloat16),
    "float16": lambda: around(mlp(nn.BatchNorm1d(8)).half(), torch.float16),
    "int8 of bfloat16": lambda: quantised(torchao.Int8WeightOnlyConfig(), torch.bfloat16),
    "autocast": lambda: Lambda(torch.autocast("cpu")(lambda m, x: m.net(x).float()), net=mlp()),
    "checkpointed": lambda: Lambda(
        lambda m, x: checkpoint(m.net, m.first(x), use_reentrant=False),
        first=nn.Linear(8, 8),
        net=around(mlp().bfloat16(), torch.bfloat16),
    ),
}


@pytest.mark.parametrize("kind", HALVED)
def test_half_precision_trains_to_within_its_own_rounding(kind):
    torch.manual_seed(0)
    model = HALVED[kind]()
    dtypes = [tensor.dtype for tensor in model.state_dict().values()]
    assert_a_step_is_pytorchs(model, tolerance=torch.finfo(torch.bfloat16).eps)
    assert [tensor.dtype for tensor in model.state_dict().values()] == dtypes


def test_a_half_precision_base_computes_as_its_float32_twin():
    base = mlp().bfloat16().requires_grad_(False)
    model = Lambda(lambda m, x: m.last(m.base(x).float()), base=base, last=nn.Linear(3, 3))
    x = X.bfloat16()
    trainer = fedet.Trainer(fedet.export(model, F.cross_entropy, (x, Y)))
    np.testing.assert_allclose(trainer.predict(x), model.float()(x.float()).detach(), atol=1e-6)


def test_distributed_data_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert_a_step_is_pytorchs(nn.parallel.DistributedDataParallel(mlp(nn.BatchNorm1d(8))))
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_under_opacus_is_refused_until_it_is_unwrapped():
    inner = mlp()
    wrapper = opacus.GradSampleModule(inner)
    for model in (wrapper, inner, nn.Sequential(wrapper)):
        with pytest.raises(fedet.ExportError, match=r"no privacy.*to_standard_module.*RecordDP"):
            fedet.export(model, F.cross_entropy, (X, Y), per_example=True)
    assert_a_step_is_pytorchs(wrapper.to_standard_module())


def test_a_wrapped_model_that_takes_a_dict_whole():
    class Net(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["a"] + batch["b"])

    model, x = nn.DataParallel(Net(8, 3)), {"a": X, "b": X}
    trainer = fedet.Trainer(fedet.export(model, F.cross_entropy, (x, Y)))
    np.testing.assert_allclose(trainer.predict(x), model(x).detach(), atol=1e-6)


def test_a_loss_that_reaches_into_the_model():
    model, features = mlp(), {}
    model[1].register_forward_hook(lambda *args: features.update(hidden=args[2]))
    model(X * 9)
    stale = features["hidden"]

    def loss(out, y):
        penalty = features["hidden"].square().mean() + model[0].weight.abs().mean()
        return F.cross_entropy(out, y) + penalty

    export(model, loss)
    assert features["hidden"] is stale
    assert_a_step_is_pytorchs(model, loss)


class Merging(nn.Linear):
    """Like loralib's layers, it folds its adapter into the frozen weight in eval mode."""

    def __init__(self):
        super().__init__(8, 3)
        self.weight.requires_grad_(False)
        self.adapter = nn.Parameter(torch.randn(3, 8))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.adapter if mode else self.adapter
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.adapter.T if self.training else 0)


def test_a_model_whose_eval_writes_to_its_weights():
    model = Merging()
    before = model.weight.clone()
    trainer = fedet.Trainer(export(model))
    assert torch.equal(model.weight, before)
    trainer.fit((X, Y), lr=1.0)
    fedet.apply_state(model, trainer.state_dict())
    np.testing.assert_allclose(trainer.predict(X), model.eval()(X).detach(), atol=1e-5)


REFUSED = {
    "holds TorchScript": lambda: nn.Sequential(torch.jit.trace(mlp(), X)),
    r"ExportedProgram.* \.module\(\)": lambda: torch.export.export(mlp(), (X,)),
    "training mode, so its aten.dropout": lambda: torch.export.export(
        mlp(nn.Dropout()), (X,)
    ).module(),
    r"training mode, so its aten.batch_norm": lambda: torch.export.unflatten(
        torch.export.export(mlp(nn.BatchNorm1d(8)), (X,))
    ),
    "also changes the layer's input": lambda: quantised(
        torchao.Int8DynamicActivationInt8WeightConfig()
    ),
    r"base.0 \(Linear\) was converted by torch.ao": lambda: around(ao.quantize_dynamic(mlp())),
    "live observer": observed,
    "use_reentrant=False": lambda: Lambda(
        lambda m, x: m.last(checkpoint(m.net, x.requires_grad_(), use_reentrant=True)),
        net=mlp(),
        last=nn.Linear(3, 3),
    ),
    r"0.bias has a hook that runs once its gradient is in \.grad": lambda: changed(
        lambda m: m[0].bias.register_post_accumulate_grad_hook(print)
    ),
    "made under torch.inference_mode": under_inference_mode,
    "lazy parameters": lambda: nn.LazyLinear(3),
    "trainable float16 weight": lambda: mlp().half(),
    "meta device": lambda: mlp().to("meta"),
    "edges is sparse": lambda: Lambda(
        lambda m, x: m.net(x @ m.edges), edges=torch.eye(8).to_sparse(), net=mlp()
    ),
    r"backward fails on the example in PyTorch itself.*inplace": lambda: mlp(
        nn.Sigmoid(), nn.ReLU(inplace=True)
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_gives_the_true_reason(reason):
    with pytest.raises(fedet.ExportError, match=reason):
        export(REFUSED[reason]())


class Logbook:
    def __init__(self):
        self.entries, self.calls, self.total = [], 0, torch.zeros(())
        self.counts, self.generator = np.zeros(2), torch.Generator()

    def log(self, module, inputs, output):
        self.entries.append(output)
        self.calls += 1
        self.total += 1
        self.counts += 1
        self.generator.seed()
        module.weight.seen = True
        module.zero_grad()


class Lightning(nn.Sequential):
    @property
    def trainer(self):
        raise RuntimeError("This module is attached to no trainer.")


@pytest.mark.parametrize("ending", [None, fedet.ExportError, KeyboardInterrupt])
def test_nothing_that_the_model_can_reach_is_changed(ending):
    def loss(out, y):
        if ending is KeyboardInterrupt and type(out) is not torch.Tensor:  # During the trace.
            raise KeyboardInterrupt
        noise = random.random() * np.random.rand() if ending is fedet.ExportError else 0
        return F.cross_entropy(out, y) + noise

    model, book = Lightning(*mlp(nn.BatchNorm1d(8), nn.Dropout().eval())), Logbook()
    F.cross_entropy(model(X), Y).backward()
    model[0].register_forward_hook(book.log)

    def look():
        return (
            [{key: id(value) for key, value in vars(m).items()} for m in model.modules()],
            [(id(p), p.data_ptr(), id(p.grad), dict(vars(p))) for p in model.parameters()],
            [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()],
            {name: tensor.tolist() for name, tensor in model.state_dict().items()},
            (len(book.entries), book.calls, book.total.item(), book.counts.tolist()),
            (book.generator.initial_seed(), torch.get_rng_state().tolist()),
            (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        )

    before = look()
    if ending:
        with pytest.raises(ending):
            export(model, loss)
    else:
        export(model, loss)
    assert look() == before


def test_pytorchs_warning_about_the_example_arrives_once():
    with warnings.catch_warnings(record=True, action="always") as caught:
        fedet.export(nn.Linear(8, 1), nn.MSELoss(), (X, X[:, 0]), optimize=False)
    assert sum("broadcasting" in str(warning.message) for warning in caught) == 1


def test_apply_state_writes_to_a_layer_made_under_inference_mode():
    model = nn.Sequential(nn.Linear(8, 8), under_inference_mode())
    state = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    fedet.apply_state(model, state)
    torch.testing.assert_close(dict(model.state_dict()), state)


@pytest.mark.parametrize(
    ("last", "value", "reason"),
    [
        (torch.zeros(1).expand(2), [1.0, 2.0], "last cannot be written to"),
        (torch.zeros(2).half(), [1.0, 1e6], "1000000.0, which torch.float16 cannot hold"),
        (torch.zeros(2).long(), [1.0, 2.5], "2.5, which torch.int64 cannot hold"),
        (torch.zeros(2, device="meta"), [1.0, 2.0], "meta device"),
    ],
)
def test_apply_state_is_all_or_nothing(last, value, reason):
    model = Lambda(None, net=mlp(), last=last)
    before = copy.deepcopy(model.net.state_dict())
    state = {f"net.{name}": tensor + 1 for name, tensor in before.items()}
    with pytest.raises(fedet.StateError, match=reason):
        fedet.apply_state(model, state | {"last": np.array(value)})
    torch.testing.assert_close(model.net.state_dict(), before, rtol=0, atol=0)


def test_apply_state_refuses_two_values_for_a_tied_tensor():
    model = nn.Sequential(*[nn.Linear(2, 2)] * 2)
    with pytest.raises(fedet.StateError, match=r"1\.bias is tied to 0\.bias"):
        fedet.apply_state(model, model.state_dict() | {"1.bias": torch.ones(2)})


@pytest.mark.parametrize("whole", [False, True], ids=["as x", "as the example"])
def test_a_program_keeps_the_columns_of_a_table(whole):
    model, frame = mlp(), pandas.DataFrame(X.double().numpy(), columns=[*"hgfedcba"])
    example = fedet.data.table(frame.assign(kind=Y.numpy()), y="kind") if whole else (frame, Y)
    program = fedet.load(fedet.export(model, F.cross_entropy, example).to_bytes())
    assert program.manifest.names.columns == tuple("hgfedcba")
    predicted = fedet.Trainer(program).predict(frame.sort_index(axis=1))
    np.testing.assert_allclose(predicted, model(X).detach(), atol=1e-6)
