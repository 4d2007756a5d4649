import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedet
from fedet.compiler import check_parity
from fedet.compiler.capture.trace import trace_all
from fedet.compiler.ir.graph import aten, needed
from fedet.compiler.ir.sizes import numel
from fedet.compiler.task import Task
from tests.compiler.support import Lambda, check_layer, few, layouts, only

spaces = st.lists(st.integers(2, 5), min_size=1, max_size=2)


@few(8)
@given(st.lists(st.integers(2, 4), max_size=2), *[st.booleans()] * 3, st.floats(0.01, 0.9))
def test_batch_norm(space, affine, track, optimize, momentum):
    kind = nn.BatchNorm2d if len(space) == 2 else nn.BatchNorm1d
    layer = kind(3, momentum=momentum, affine=affine, track_running_stats=track)
    check_layer(layer, (3, *space), optimize=optimize)


@few(4)
@given(spaces, *[st.booleans()] * 3)
def test_instance_norm(space, affine, track, optimize):
    layer = getattr(nn, f"InstanceNorm{len(space)}d")(3, affine=affine, track_running_stats=track)
    check_layer(layer, (3, *(size + 1 for size in space)), optimize=optimize)


@few(4)
@given(spaces, st.sampled_from([1, 2, 4]), st.booleans(), st.booleans())
def test_group_norm(space, groups, affine, optimize):
    check_layer(nn.GroupNorm(groups, 8, affine=affine), (8, *space), optimize=optimize)


@few(6)
@given(st.sampled_from([nn.LayerNorm, nn.RMSNorm]), spaces, st.booleans(), st.booleans())
def test_layer_and_rms_norm(kind, space, affine, optimize):
    check_layer(kind([*space, 3], elementwise_affine=affine), (2, *space, 3), optimize=optimize)


@few(6)
@given(layouts, st.sampled_from([1, 2, 6]), st.integers(1, 12), st.booleans())
def test_group_norm_in_either_layout(chosen, groups, length, affine):
    norm = nn.GroupNorm(groups, 12, affine=affine)
    model = Lambda(lambda m, x: m.norm(m.conv(x)), conv=nn.Conv1d(2, 12, 2), norm=norm)
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, -2, 2)
    with only(chosen):
        check_parity(
            model, nn.MSELoss(), (torch.randn(3, 2, length + 1), torch.randn(3, 12, length))
        )


def test_frozen_batch_norm_has_no_buffers_in_the_state():
    program = check_layer(nn.Sequential(nn.BatchNorm2d(3).eval()), (3, 4, 4))
    assert not program.manifest.buffers


@few(10)
@given(st.sampled_from([1, 2, 4]), *[st.booleans()] * 5)
def test_batch_norm_joins_the_convolution_before_it(groups, bias, frozen, fixed, twice, written):
    def forward(m, x):
        y = m.convolution(x)
        if frozen:
            x += 1
        y = y.mul_(2) if written else y
        return (m.norm(y) + y if twice else m.norm(y)).tanh() * m.gain

    torch.manual_seed(0)
    convolution = nn.Conv2d(4, 4, 3, padding=1, groups=groups, bias=bias).requires_grad_(not frozen)
    norm = nn.BatchNorm2d(4).train(not fixed).requires_grad_(not frozen)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    model = Lambda(forward, convolution=convolution, norm=norm, gain=nn.Parameter(torch.ones(5)))
    example = torch.randn(6, 4, 4, 5), torch.randn(6, 4, 4, 5)
    check_parity(model, nn.MSELoss(), example)

    (trace,) = trace_all(Task(model, nn.MSELoss(), example), [6], (), training=False)
    large = [n for n in needed(trace.outputs.values()) if numel(n.shape) == 6 * 4 * 4 * 5]
    by_channel = [n for n in large if n.op is aten.mul.Tensor and numel(n.args[1].shape) == 4]
    assert len(by_channel) == written


def test_cumulative_average():
    check_layer(nn.BatchNorm1d(3, momentum=None), (3,))


def test_running_statistics_start_from_the_models_and_are_used_in_eval():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    x, y = torch.randn(4, 4), torch.randn(4, 3)
    model(x)
    trainer = fedet.Trainer(fedet.export(model, nn.MSELoss(), (x, y)))
    state = trainer.state_dict()
    assert list(state) == list(model.state_dict())
    np.testing.assert_array_equal(state["1.running_mean"], model[1].running_mean)

    state["1.running_var"] *= 3
    model[1].running_var *= 3
    trainer.load_state_dict(state)
    np.testing.assert_allclose(trainer.predict(x[:1]), model.eval()(x[:1]).detach(), atol=1e-6)

    with pytest.warns(fedet.FedetWarning, match="2 to 4 rows"):
        fit = trainer.fit((torch.randn(5, 4), torch.randn(5, 3)))
    assert (fit.steps, fit.skipped, fit.num_examples) == (1, 1, 4)
    assert trainer.state_dict()["1.num_batches_tracked"] == 2
    with pytest.raises(fedet.DataError, match="1 rows"):
        trainer.forward_backward(x[:1], y[:1])
    with pytest.raises(fedet.StateError, match="variance"):
        trainer.load_state_dict(state | {"1.running_var": -np.ones(3)})


@pytest.mark.parametrize("pools", [False, True])
def test_a_write_through_data_is_not_lost_when_layers_are_joined(pools):
    class Clamping(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 8, 3).requires_grad_(False)
            self.norm = nn.BatchNorm2d(8).requires_grad_(False).eval()
            self.head = nn.Linear(8, 3)

        def forward(self, x):
            y = self.conv(x).relu() if pools else self.conv(x)
            y[:, :6].data.clamp_(-6, 6)
            y = nn.functional.max_pool2d(y, 2) if pools else self.norm(y)
            return self.head(y.mean((2, 3)))

    torch.manual_seed(0)
    model, loss = Clamping(), nn.CrossEntropyLoss()
    x, y = torch.randn(4, 3, 10, 10), torch.arange(4) % 3
    score = fedet.Trainer(fedet.export(model, loss, (x, y))).evaluate((30 * x, y))
    assert score.loss == pytest.approx(loss(model(30 * x), y).item(), rel=1e-5)
