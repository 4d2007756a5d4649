"""What a host in another language relies on: the optimisers' methods, and steady outputs."""

import shutil
import subprocess
from pathlib import Path

import executorch
import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import fedet
from fedet.compiler.eager import SharedNoise
from fedet.program.manifest import ADAM, SETTINGS, SGD
from fedet.runtime import bindings
from tests import fleet

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        # The first weight is large enough for XNNPACK to step it, and the others are not.
        self.first, self.norm, self.last = nn.Linear(4, 515), nn.LayerNorm(515), nn.Linear(515, 3)
        self.unused, self.gain = nn.Linear(2, 2), nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        hidden = self.norm(self.first(x))
        return self.last(hidden.tanh() if len(x) > 4 else hidden * hidden) * self.gain


def call(module, method, arrays):
    results = module.run_method(method, [*map(torch.as_tensor, arrays)], clone_outputs=False)
    return [torch.as_tensor(result) for result in results]


@pytest.fixture
def module():
    return bindings.load(fleet.program(Branching).pte, None)


def test_the_first_calls_gradient_tensors_serve_every_branch(module):
    """ExecuTorch's C++ TrainingModule keeps them."""
    model = Branching()
    count = len([*model.parameters()])
    kept = call(module, "forward", fleet.examples(8))[-2 * count : -count]
    for rows in (3, 7, 1):
        x, y = map(torch.tensor, fleet.examples(rows, seed=rows))
        call(module, "forward", (x, y))
        loss = nn.functional.cross_entropy(model(x), y)
        expected = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
        torch.testing.assert_close(kept, list(expected))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        (torch.optim.Adam, {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
        (torch.optim.AdamW, {"weight_decay": 0.1, "eps": 1e-3}),
    ],
)
def test_the_programs_optimisers_are_pytorchs(module, kind, options):
    model, method = Branching(), SGD if kind is torch.optim.SGD else ADAM
    weights = [*model.parameters()]
    optimizer, count = kind(weights, lr=1, **options), len(weights)
    (settings,) = optimizer.param_groups
    state = [torch.zeros_like(weight) for weight in weights * (1 if method == SGD else 2)]
    for step, rows in enumerate((8, 3, 8, 5), start=1):
        x, y = map(torch.tensor, fleet.examples(rows, seed=step))
        settings["lr"] = 0.01 / step
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

        known = settings | {"step": step, "decoupled": kind is torch.optim.AdamW}
        known["beta1"], known["beta2"] = settings.get("betas", (0, 0))
        numbers = np.array([known[name] for name in SETTINGS[method]], np.float64)
        results = call(module, "forward", (x, y))
        call(module, method, [numbers, *results[-count:], *results[-2 * count : -count], *state])
    torch.testing.assert_close(results[-count:], [weight.detach() for weight in weights])


class BothWays(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 130), nn.Linear(130, 3)
        self.frozen = nn.Parameter(torch.randn(130, 130) / 11, requires_grad=False)

    def forward(self, x):
        return self.last((self.first(x) @ self.frozen).tanh() @ self.frozen.T)


def test_the_weight_cache_of_apples_builds_tells_a_weight_from_its_transpose(capfd):
    program, data = fleet.program(BothWays), fleet.examples(8)
    model = BothWays()
    loss = nn.functional.cross_entropy(model(torch.tensor(data[0])), torch.tensor(data[1]))
    expected = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    bindings.native()._set_option("XnnpackBackend", {"weight_cache_enabled": True})
    try:
        results = call(module := bindings.load(program.pte, None), "forward", data)
    finally:
        bindings.native()._set_option("XnnpackBackend", {"weight_cache_enabled": False})
    torch.testing.assert_close(results[-8:-4], list(expected))
    del results, module
    assert "XNNWeightsCache" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("cmake") and Path("/usr/include/nlohmann").is_dir()),
    reason="needs cmake and nlohmann-json3-dev",
)
def test_the_cpp_example_trains_as_pytorch_does(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr

    torch.manual_seed(0)
    layers = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3)
    model, (x, y) = nn.Sequential(*layers), map(torch.tensor, fleet.examples(21))
    program = fedet.export(model, nn.CrossEntropyLoss(), (x[:8], y[:8]))
    program.save(tmp_path / "model.pte")
    x.numpy().tofile(tmp_path / "x.bin")
    y.numpy().tofile(tmp_path / "y.bin")
    run("cmake", "-S", EXAMPLE, "-B", "build", f"-DCMAKE_PREFIX_PATH={executorch.__path__[0]}")
    run("cmake", "--build", "build")
    run("build/train", "model.pte", "x.bin", "y.bin", "3", "weights.safetensors")
    trainer = fedet.Trainer(program)
    trainer.load_state_dict(safetensors.numpy.load_file(tmp_path / "weights.safetensors"))

    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    twister = np.random.RandomState(0)  # It draws what std::mt19937 does.
    for xs, ys in [*zip(x.split(8), y.split(8), strict=True)] * 3:
        bits = twister.randint(2**32, size=16 * len(xs), dtype=np.uint32) >> 8
        optimizer.zero_grad()
        with SharedNoise([bits.astype(np.float32) / 2**24]):
            nn.functional.cross_entropy(model(xs), ys).backward()
        optimizer.step()
    fleet.assert_close(trainer.state_dict(), fleet.state_of(model))
    assert trainer.state_dict()["1.num_batches_tracked"] == 9
