"""Data sets that draw random numbers as they are read."""

import functools
import random

import numpy as np
import pytest
import torch

from fedet.data import Subset, iid
from fedet.data.seeding import with_seed
from tests import fleet
from tests.fleet import assert_close, assert_same

X, Y = fleet.examples(60)
MODULE_LEVEL = np.random.default_rng()


class Noisy:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return X[index] + np.float32(self.draw()), Y[index]


class Owner:
    def __init__(self):
        self.steps = [{"rng": random.Random()}, np.random.RandomState()]

    def __call__(self):
        return self.steps[0]["rng"].random() + self.steps[1].rand()


class NamesAGlobal:
    def __call__(self):
        return self.helper()

    def helper(self):
        return sum(MODULE_LEVEL.random() for _ in range(2))


def closure():
    rng = np.random.default_rng()
    return lambda: rng.random()


DRAWS = {
    "python": lambda: lambda: random.random(),
    "numpy": lambda: lambda: np.random.normal(),
    "torch": lambda: lambda: torch.randn(()),
    "attributes": Owner,
    "global": NamesAGlobal,
    "closure": closure,
    "method": lambda: random.Random().random,
    "numpy method": lambda: np.random.default_rng().random,
    "partial": lambda: functools.partial(torch.rand, (), generator=torch.Generator()),
}


def states():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        MODULE_LEVEL.bit_generator.state,
    )


def run(data, **options):
    tests = [Subset(data, range(9))] * 3
    return fleet.simulate(iid(data, 3), test=data, client_tests=tests, **options)


@pytest.mark.parametrize("kind", DRAWS)
def test_the_seed_decides_every_draw_and_the_generators_are_left_alone(kind):
    fleet.program()
    before, first = states(), run(Noisy(DRAWS[kind]()))
    assert states() == before
    used = Noisy(DRAWS[kind]())
    used[0]
    again, other = run(used), run(used, seed=1)
    assert_same(again.state_dict, first.state_dict)
    assert again.history == first.history
    assert not np.allclose(other.state_dict["head.weight"], first.state_dict["head.weight"])


def test_no_draw_repeats_between_clients_rounds_and_epochs():
    seen = []
    data = Noisy(lambda: seen.append(np.random.random()) or 0)
    fleet.simulate(iid(data, 3), config={"local-epochs": 2, "shuffle": False})
    assert len(set(seen)) == len(seen) == 2 * 2 * len(Y)


def test_a_resumed_run_draws_as_an_unbroken_one(tmp_path):
    run(Noisy(Owner()), rounds=1, run_dir=tmp_path)
    resumed = run(Noisy(Owner()), run_dir=tmp_path, resume=True)
    assert resumed.history == run(Noisy(Owner())).history


def test_workers_draw_as_this_process_does():
    x, y, own = X, Y, np.random.default_rng()

    class Everything:
        def __len__(self):
            return len(y)

        def __getitem__(self, index):
            import torch  # A worker first meets torch here, in the middle of a batch.

            noise = torch.randn(4).numpy() + np.random.normal() + random.random() + own.random()
            return x[index] + noise, y[index]

    here, there = run(Everything()), run(Everything(), workers=2)
    assert_close(there.state_dict, here.state_dict)
    assert there.history[-1].client_loss == pytest.approx(here.history[-1].client_loss, abs=1e-5)


def test_a_lazy_sequence_that_draws_gives_a_client_the_same_data_each_round():
    class Lazy:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return fleet.examples(np.random.randint(10, 1000))

    history = fleet.simulate(Lazy(), rounds=3).history
    assert len({record.num_examples for record in history}) == 1


class Drawn:
    """A lazy sequence of synthetic clients."""

    def __init__(self):
        self.first_values = []

    def __len__(self):
        return 3

    def __getitem__(self, index):
        x = np.random.normal(size=(16, 4))
        self.first_values.append(x[0, 0])
        return x, x[:, :3].argmax(axis=1)


def test_lazy_clients_keep_their_data_and_are_not_tested_on_it():
    train, test = Drawn(), Drawn()
    fleet.simulate(train, client_tests=test)
    assert len(set(train.first_values)) == len(set(test.first_values)) == 3
    assert not set(train.first_values) & set(test.first_values)


def test_plain_arrays_pay_nothing():
    (part,) = iid((X, Y), 1)
    assert with_seed(part, 0, repeatable=False) is part
