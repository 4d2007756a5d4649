"""Frozen weights in a base: rounded to int8, stored once, mapped, and verified."""

import copy
import hashlib
import json
import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fedet
from fedet.program import base
from tests import fleet
from tests.compiler.language import Model, cosine_of_changes, next_token, tokens, trained

BATCHES = [tokens(2, 8, seed) for seed in range(4)]
DATA = tuple(torch.cat(part) for part in zip(*BATCHES, strict=True))


@pytest.fixture(scope="module")
def program():
    return fedet.export(Model(), next_token, tokens(2, 8), quantize="int8")


def fitted(program, data=DATA):
    trainer = fedet.Trainer(program)
    trainer.fit(data, lr=0.1, shuffle=False)
    return trainer.state_dict()


def with_rounded_weights(model):
    """Symmetric int8 with a scale for each output."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            scale = weight.abs().amax(0 if "qkv" in name else 1, keepdim=True) / 127
            weight.data = (weight / scale).round() * scale
    return model


def test_int8_trains_as_pytorch_does_on_the_rounded_weights(program):
    state, start = fitted(program), fedet.Trainer(program).state_dict()
    fleet.assert_close(state, trained(with_rounded_weights(Model()), next_token, BATCHES, 0.1))
    assert cosine_of_changes(start, state, trained(Model(), next_token, BATCHES, 0.1)) > 0.99


def test_each_frozen_weight_takes_one_byte_once(program):
    """The two blocks have equal weights, and the head is the embedding."""
    model = Model(blocks=1)
    weights = sum(p.numel() for p in model.parameters() if not p.requires_grad)
    assert weights <= program.base.size <= weights + 512
    assert len(program.pte) < 2 * weights


def test_no_product_shares_a_call_with_the_widening_of_its_weight(program):
    """XNNPACK would take a workspace of the weight's rows squared."""
    labels = json.loads(program.signatures["fedet_labels"].outputs[0])
    calls = sum(len(found) for _, operator, found in labels if operator == "XNNPACK _to_copy")
    assert calls >= 2 * 3 * 2


def test_export_reports_what_the_rounding_did_and_leaves_the_model(capsys):
    model, (x, y) = Model(blocks=1), tokens(1, 8)
    rounding = fedet.export(model, next_token, (x, y), quantize="int8").manifest.rounding
    fleet.assert_same(fleet.state_of(model), fleet.state_of(Model(blocks=1)))
    losses, gradients = [], []
    for each in (model, with_rounded_weights(model)):
        losses.append(next_token(each(x), y))
        own = [p for p in each.parameters() if p.requires_grad]
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(losses[-1], own)]))
    assert [rounding.loss_before, rounding.loss_after] == pytest.approx([x.item() for x in losses])
    assert rounding.cosine == pytest.approx(torch.cosine_similarity(*gradients, 0).item(), abs=1e-6)
    said = capsys.readouterr().err
    assert f"cosine of {rounding.cosine:.4f}" in said
    assert "checking training against PyTorch" in said


def test_rounding_that_ruins_the_gradients_is_warned_of():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 3))
    model[0].weight[:, 0] = 100  # All else in a row rounds to zero.
    x = torch.randn(4, 64) * (torch.arange(64) > 0)
    with pytest.warns(fedet.FedetWarning, match="may train badly"):
        fedet.export(model, nn.CrossEntropyLoss(), (x, torch.arange(4) % 3), quantize="int8")


def test_another_adapter_and_batch_size_have_the_same_base(program):
    other = fedet.export(Model(rank=3), next_token, tokens(1, 4), quantize="int8", recompute=True)
    assert other.base.digest == program.base.digest
    assert other.digest != program.digest


def test_convolutions_and_weights_that_are_not_multiplied_are_rounded_too():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.conv = nn.Conv2d(1, 16, 1), nn.Conv2d(16, 16, 3).requires_grad_(False)
            self.table = nn.Parameter(torch.randn(80, 16), False)

        def forward(self, x):
            return self.conv(self.first(x)).mean((2, 3)) * self.table[10:20].sum(0) + self.table[3]

    torch.manual_seed(0)
    example = torch.randn(3, 1, 5, 5), torch.randn(3, 16)
    program = fedet.export(Net(), nn.MSELoss(), example, quantize="int8")
    assert {tensor.dtype for tensor in program.manifest.base.tensors} == {"int8"}
    assert program.base.size >= 16 * 16 * 9 + 80 * 16


def test_a_frozen_weight_that_training_writes_to_is_not_rounded():
    class Averaged(nn.Module):
        def __init__(self):
            super().__init__()
            self.student = nn.Linear(32, 32, bias=False)
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)

        def forward(self, x):  # At first this changes no value.
            if self.training:
                self.teacher.weight.data.lerp_(self.student.weight.data, 0.5)
            return self.student(x) + self.teacher(x)

    model, x = Averaged(), torch.randn(2, 32)
    program = fedet.export(model, nn.MSELoss(), (x, x), quantize="int8")
    fleet.assert_same(fedet.Trainer(program).state_dict(), fleet.state_of(model))
    assert program.manifest.rounding is None


@pytest.mark.parametrize("optimize", [True, False])
def test_torchaos_own_int8_values_are_kept(optimize):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 48).requires_grad_(False))
    quantize_(model[1], Int8WeightOnlyConfig())
    example = torch.randn(4, 8), torch.randn(4, 48)
    program = fedet.export(model, nn.MSELoss(), example, optimize=optimize)
    (stored,) = program.base.tensors(program.manifest.base)
    np.testing.assert_array_equal(stored, model[1].weight.qdata)
    expected = model(example[0]).detach()
    np.testing.assert_allclose(fedet.Trainer(program).predict(example[0]), expected, atol=1e-5)


def test_large_float32_weights_are_mapped_in_tiles_and_exact(tmp_path):
    model, batches = Model(blocks=1, vocabulary=70_000), [tokens(1, 4, i) for i in range(2)]
    fedet.export(model, next_token, batches[0]).save(tmp_path / "model.pte")
    program = fedet.load(tmp_path / "model.pte")
    assert program.working_memory < program.base.size < 4.1 * 32 * 71_000
    views = program.base.tensors(program.manifest.base)
    assert not any(view.flags.owndata or view.flags.writeable for view in views)
    data = tuple(torch.cat(part) for part in zip(*batches, strict=True))
    fleet.assert_close(fitted(program, data), trained(model, next_token, batches, 0.1))


def test_every_way_to_move_a_program_keeps_its_base(program, tmp_path):
    program.save(path := tmp_path / "model.pte")
    assert path.read_bytes() == program.to_bytes()
    assert path.stat().st_size == program.size
    loaded, expected = fedet.load(path), fitted(program)
    for other in (loaded, fedet.load(loaded.to_bytes()), pickle.loads(pickle.dumps(loaded))):
        assert other.digest == program.digest
        fleet.assert_same(fitted(other), expected)


@pytest.mark.parametrize("place", [-1, -20, -300, -100_000, "cut", "no base", "longer"])
def test_a_damaged_base_is_refused(program, tmp_path, place):
    content = bytearray(program.to_bytes())
    if isinstance(place, int):
        content[place] ^= 1
    else:
        content = {"cut": content[:-5000], "no base": program.pte, "longer": content + b"\0"}[place]
    (tmp_path / "model.pte").write_bytes(content)
    for source in (tmp_path / "model.pte", bytes(content)):
        with pytest.raises(fedet.ProgramError, match="truncated or altered"):
            fedet.load(source)


def test_a_file_is_hashed_once_until_it_changes(program, tmp_path, monkeypatch):
    hashed = []
    monkeypatch.setattr(base, "_WORTH_A_NOTE", 0)
    monkeypatch.setattr(
        base, "hashlib", SimpleNamespace(sha256=lambda: hashed.append(1) or hashlib.sha256())
    )
    program.save(path := tmp_path / "model.pte")
    fedet.load(path), fedet.load(path)
    assert len(hashed) == 1
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"damage")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(fedet.ProgramError, match="truncated or altered"):
        fedet.load(path)


def test_a_file_may_be_replaced_but_not_written_to_while_in_use(program, tmp_path):
    program.save(path := tmp_path / "model.pte")
    trainer = fedet.Trainer(fedet.load(path))
    expected = trainer.evaluate(DATA)
    fleet.program().save(path)
    assert trainer.evaluate(DATA) == expected
    program.save(path)
    trainer = fedet.Trainer(fedet.load(path))
    path.write_bytes(b"copied over")
    with pytest.raises(fedet.ProgramError, match="was written to"):
        trainer.evaluate(DATA)


def test_quantize_needs_a_known_form_and_frozen_weights():
    example = torch.randn(2, 4), torch.randn(2, 4)
    with pytest.raises(fedet.ConfigError, match="'int8' or None"):
        fedet.export(nn.Linear(4, 4), nn.MSELoss(), example, quantize="int4")
    with pytest.raises(fedet.ConfigError, match="the model has none"):
        fedet.export(nn.Linear(4, 4), nn.MSELoss(), example, quantize="int8")


def test_small_frozen_weights_are_stored_once_and_packed():
    def build():
        torch.manual_seed(0)
        wide = nn.Linear(130, 160), nn.Tanh(), nn.Linear(160, 130)
        nn.Sequential(*wide).requires_grad_(False)
        wide[2].bias.requires_grad_(True)
        return nn.Sequential(nn.Linear(4, 130), *wide, nn.Linear(130, 3))

    packed, data = fleet.program(build), fleet.examples(11)
    weights = sum(p.nbytes for p in build().parameters())
    assert weights < len(packed.pte) < 1.5 * weights
    for layer in build()[1], build()[3]:  # XNNPACK finds a packed weight by this key.
        content = repr(layer.weight.shape).encode() + layer.weight.numpy().tobytes()
        assert hashlib.sha256(content).hexdigest()[:24].encode() in packed.pte
    fleet.assert_close(fitted(packed, data), fleet.train(build(), data))
    with pytest.raises(fedet.ConfigError, match="Choose one"):
        fedet.export(build(), nn.CrossEntropyLoss(), data, pack=True, quantize="int8")
