"""`Trainer.fit` against the plain PyTorch loop."""

import numpy as np
import pytest
import torch

import fedet
from fedet.data.seeding import mapped
from fedet.data.source import as_source


@pytest.mark.parametrize("count", [1, 31, 32, 33])
@pytest.mark.parametrize("which", ["case", "own_loss_case"])
def test_any_number_of_examples(request, which, count):
    case = request.getfixturevalue(which)
    trainer = fedet.Trainer(case.program)
    fit = trainer.fit(case.data(count), epochs=2, lr=0.1, momentum=0.9, shuffle=False)
    state, loss = case.reference(count, lr=0.1, momentum=0.9)
    case.assert_close(trainer.state_dict(), state)
    assert fit == fedet.FitResult(pytest.approx(loss, rel=1e-5), count, 2 * -(-count // 32))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.8, "dampening": 0.3},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        {"weight_decay": 0.1},
    ],
)
def test_sgd_options(case, trainer, options):
    trainer.fit(case.data(), epochs=2, lr=0.1, shuffle=False, **options)
    case.assert_close(trainer.state_dict(), case.reference(70, lr=0.1, **options)[0])


def test_adamw(case, trainer):
    options = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-6}
    trainer.fit(case.data(), epochs=2, shuffle=False, optimizer="adamw", **options)
    case.assert_close(
        trainer.state_dict(), case.reference(70, kind=torch.optim.AdamW, **options)[0]
    )


def test_proximal_term_and_clipping(case, trainer):
    start = {name: torch.tensor(array) for name, array in trainer.state_dict().items()}

    def hook(parameters):
        pulled = [name for name in parameters if name != "4.bias"]
        sum(0.25 * (parameters[name] - start[name]).square().sum() for name in pulled).backward()
        assert torch.nn.utils.clip_grad_norm_(parameters.values(), 0.1) > 0.1

    options = {"proximal_mu": 0.5, "proximal_exclude": ["4.bias"], "clip_norm": 0.1}
    trainer.fit(case.data(), epochs=2, lr=0.5, shuffle=False, **options)
    case.assert_close(trainer.state_dict(), case.reference(70, hook=hook, lr=0.5)[0])


def test_a_smaller_batch_and_drop_last(case, trainer):
    fit = trainer.fit(case.data(25), epochs=2, lr=0.1, shuffle=False, batch_size=10, drop_last=True)
    assert (fit.steps, fit.num_examples) == (4, 20)
    case.assert_close(trainer.state_dict(), case.reference(20, size=10, lr=0.1)[0])


def test_stopping_keeps_the_work_and_counts_it(case, trainer):
    fit = trainer.fit(case.data(), lr=0.1, shuffle=False, should_stop=lambda: True)
    assert (fit.steps, fit.num_examples, fit.stopped_early) == (1, 32, True)
    case.assert_close(trainer.state_dict(), case.reference(32, epochs=1, lr=0.1)[0])
    fit = trainer.fit(case.data(), epochs=5, max_steps=4)
    assert (fit.steps, fit.num_examples, fit.stopped_early) == (4, 70, False)


def test_shuffling_reads_each_example_once_an_epoch_in_a_seeded_order(case, trainer):
    class Watched(list):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    orders = []
    for seed in (0, 0, 1):
        reads = []
        trainer.fit(Watched(zip(*case.data(), strict=True)), epochs=2, seed=seed)
        assert sorted(reads[:70]) == sorted(reads[70:]) == list(range(70))
        assert reads[:70] != reads[70:]
        orders.append(reads)
    assert orders[0] == orders[1] != orders[2]


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "float64 and int32": lambda x, y: (x.astype("float64"), y.astype("int32")),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "whole floats as labels": lambda x, y: (x, y.astype("float32")),
    "big-endian": lambda x, y: (x.astype(">f4"), y),
    "strided": lambda x, y: (np.asfortranarray(x), np.repeat(y, 2)[::2]),
    "read-only": lambda x, y: (read_only(x), read_only(y)),
    "channels-last": lambda x, y: (
        torch.tensor(x, requires_grad=True).contiguous(memory_format=torch.channels_last),
        torch.tensor(y),
    ),
    "data set": lambda x, y: torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_data(case, trainer, form):
    data = FORMS[form](*case.data(33))
    if isinstance(data, tuple):
        loss = trainer.forward_backward(data[0][:3], data[1][:3])
        assert loss == pytest.approx(case.loss(case.model(case.x[:3]), case.y[:3]).item(), rel=1e-5)
    trainer.fit(data, epochs=2, lr=0.1, shuffle=False)
    case.assert_close(trainer.state_dict(), case.reference(33, lr=0.1)[0])


def test_data_that_gives_no_step_is_refused_before_any_epoch(case, trainer):
    with pytest.raises(fedet.DataError, match="drop_last needs 32"):
        trainer.fit(case.data(5), drop_last=True, epochs=10**15)


def test_each_fit_draws_afresh_and_a_script_repeats(case):
    plain, seeded = fedet.Trainer(case.program), fedet.Trainer(case.program)
    for seed in range(3):
        assert plain.fit(case.data(), lr=0.1) == seeded.fit(case.data(), lr=0.1, seed=seed)
    huge = [fedet.Trainer(case.program).fit(case.data(), seed=2**k + 1).loss for k in (100, 200)]
    assert huge[0] != huge[1]


def test_a_map_gets_one_batch_at_a_time_and_its_draws_follow_its_seed(case):
    own = np.random.default_rng()

    def run(seed):
        def jitter(x, y):
            seen.append((len(x), np.random.rand(), own.random()))
            return x, y

        seen, trainer = [], fedet.Trainer(case.program)
        data = mapped(as_source(case.data()), jitter, seed)
        trainer.fit(data, batch_size=30)
        trainer.evaluate(data)
        return seen

    assert [rows for rows, *_ in run(1)] == [30, 30, 10, 32, 32, 6]
    assert run(1) == run(1)
    assert len({*run(1), *run(2)}) == 12


def test_evaluation_scores_a_last_row_that_the_model_cannot_take_alone():
    model, loss = torch.nn.Linear(3, 3), torch.nn.MSELoss()
    model.register_forward_pre_hook(lambda _, x: x[0] - x[0][2])
    x, y = torch.randn(2, 7, 3)
    trainer = fedet.Trainer(fedet.export(model, loss, (x[:6], y[:6])))
    outputs = torch.cat([model(x[:4]), model(x[4:])]).detach()
    np.testing.assert_allclose(trainer.predict(x), outputs, atol=1e-5)
    assert trainer.evaluate((x, y)).loss == pytest.approx(loss(outputs, y).item(), 1e-5)
