"""Programs made by ExecuTorch's own recipe, and fedet's programs under its own TrainingModule."""

import copy

import numpy as np
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.extension.training import _load_for_executorch_for_training_from_buffer
from torch import nn
from torch.export.experimental import _export_forward_backward

import fedet
from fedet.runtime import bindings


class WithLoss(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.frozen, self.head = nn.Linear(4, width).requires_grad_(False), nn.Linear(width, 3)

    def forward(self, x, scale, y):
        logits = self.head(self.frozen(x)) * scale
        return nn.functional.cross_entropy(logits, y), logits.detach()


class Counting(WithLoss):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(3))

    def forward(self, x, scale, y):
        self.calls.add_(1)
        return super().forward(x, scale, y)


torch.manual_seed(0)
X, SCALE, Y = torch.randn(20, 4), torch.rand(3) + 1, torch.randint(0, 3, (20,))


def joint(model, dynamic=False):
    rows = {0: torch.export.Dim("rows", min=1, max=8)}
    shapes = (rows, None, rows) if dynamic else None
    example = X[:8].clone(), SCALE, Y[:8].clone()
    return _export_forward_backward(torch.export.export(model, example, dynamic_shapes=shapes))


def assert_trains_like_pytorch(trainer, model, count, used):
    fit = trainer.fit((X[:count], SCALE, Y[:count]), lr=0.1, momentum=0.9, shuffle=False)
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.head.parameters(), 0.1, 0.9)
    for x, y in zip(X[:used].split(8), Y[:used].split(8), strict=True):
        optimizer.zero_grad()
        model(x, SCALE, y)[0].backward()
        optimizer.step()
    assert fit.num_examples == used
    assert list(trainer.state_dict()) == ["head.weight", "head.bias"]
    for name, array in trainer.state_dict().items():
        np.testing.assert_allclose(array, model.get_parameter(name).detach(), atol=1e-6)


def test_a_static_program_scores_every_row_but_trains_on_full_batches():
    model = WithLoss()
    trainer = fedet.Trainer(fedet.load(to_edge(joint(model)).to_executorch().buffer))
    trainer.forward_backward(X[:8], SCALE, Y[:8])
    np.testing.assert_allclose(trainer.outputs[1], model(X[:8], SCALE, Y[:8])[1], atol=1e-6)
    for count in (20, 3):
        data = X[:count], SCALE, Y[:count]
        score = trainer.evaluate(data)
        assert (score.num_examples, score.loss) == (
            count,
            pytest.approx(model(*data)[0].item(), 1e-5),
        )
    with pytest.raises(fedet.DataError, match="exactly 8 rows"):
        trainer.fit((X[:7], SCALE, Y[:7]))
    with pytest.raises(fedet.DataError, match="out of range"):
        trainer.fit((X[:16], SCALE, Y[:16] + 2))
    with pytest.raises(fedet.ProgramError, match="no eval method"):
        trainer.predict(X)
    with pytest.warns(fedet.FedetWarning, match="exactly 8 rows"):
        assert_trains_like_pytorch(trainer, model, 20, 16)


def test_what_a_stock_program_would_get_wrong_is_refused():
    model = WithLoss()
    centred = model.head.register_forward_pre_hook(lambda _, x: x[0] - x[0].mean(0))
    trainer = fedet.Trainer(fedet.load(to_edge(joint(model)).to_executorch().buffer))
    with pytest.raises(fedet.DataError, match="affect each other"):
        trainer.evaluate((X, SCALE, Y))
    centred.remove()
    model.frozen = nn.Sequential(nn.Linear(4, 5), nn.Dropout())
    with pytest.raises(fedet.ProgramError, match="dropout"):
        fedet.Trainer(fedet.load(to_edge(joint(model)).to_executorch().buffer))


def test_several_methods_with_a_dynamic_batch_axis():
    models = {"narrow": WithLoss(2), "wide": WithLoss(6)}
    edge = to_edge({name: joint(model, dynamic=True) for name, model in models.items()})
    program = fedet.load(edge.to_executorch().buffer)
    with pytest.raises(fedet.ProgramError, match="narrow"):
        fedet.Trainer(program)
    for name, model in models.items():
        assert_trains_like_pytorch(fedet.Trainer(program, method=name), model, 17, 17)


def test_weights_in_a_ptd_file(tmp_path):
    model, config = WithLoss(), ExecutorchBackendConfig(external_mutable_weights=True)
    manager = to_edge({"train": joint(model)}).to_executorch(config)
    (tmp_path / "stock.pte").write_bytes(manager.buffer)
    with pytest.raises(fedet.ProgramError, match="ptd"):
        fedet.Trainer(fedet.load(tmp_path / "stock.pte"))
    manager.write_tensor_data_to_file(str(tmp_path))
    named = fedet.load(manager.buffer, data=next(tmp_path.glob("*.ptd")))
    assert fedet.load(tmp_path / "stock.pte").digest == named.digest
    named.save(tmp_path / "copy.pte")
    assert_trains_like_pytorch(fedet.Trainer(fedet.load(tmp_path / "copy.pte")), model, 16, 16)


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("inference-only", lambda: torch.export.export(nn.Linear(4, 2), (X,))),
        ("updates a buffer", lambda: joint(Counting())),
    ],
)
def test_programs_that_cannot_train_are_refused(message, build):
    with pytest.raises(fedet.ProgramError, match=message):
        fedet.load(to_edge(build()).to_executorch().buffer)


@pytest.mark.skipif(bindings.is_lean(), reason="TrainingModule needs outputs that are torch's")
def test_the_stock_training_module_runs_a_fedet_program():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(5, 3))
    program = fedet.export(model, nn.CrossEntropyLoss(), (X[:8], Y[:8]))
    manifest, state = program.manifest, model.state_dict()
    buffers = [state[spec.name].clone() for spec in manifest.buffers]
    (noise,) = [torch.rand(spec.counts[6 - 1]) for spec in manifest.noise]
    module = _load_for_executorch_for_training_from_buffer(program.to_bytes())
    loss = module.forward_backward("forward", (X[:6], Y[:6], *buffers, noise))[0]

    hidden = model[:2](X[:6]) * (noise.view(6, 5) < 0.5) * 2
    expected = nn.functional.cross_entropy(model[3](hidden), Y[:6])
    expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        module.named_gradients(), {n: p.grad for n, p in model.named_parameters()}
    )
