"""The process's loaded programs, and turns on their shared trainers."""

import os
import threading
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import torch

import fedet
from fedet.runtime import bindings, cache
from fedet.runtime.cache import LoadedProgram


def test_one_copy_serves_every_thread_count(case):
    loaded = LoadedProgram.of(case.program, threads=2)
    assert LoadedProgram.of(case.program, method="forward", threads=1) is loaded
    for threads, expected in [(2, 2), (None, 2), (1, 1)]:
        with loaded.use({}, threads=threads) as trainer:
            assert bindings.thread_count() == expected
            trainer.fit(case.data(), epochs=2, lr=0.1, shuffle=False)
            case.assert_close(trainer.state_dict(), case.reference(70, lr=0.1)[0])


def test_clear_frees_the_programs(case):
    loaded = weakref.ref(LoadedProgram.of(case.program))
    assert loaded() is not None
    cache.clear()
    assert loaded() is None


def test_each_fit_of_a_turn_is_pulled_to_its_own_start(case, trainer):
    state = {name: array + 0.1 for name, array in trainer.state_dict().items()}
    sent = {name: array.copy() for name, array in state.items()}
    trainer.load_state_dict(state)
    with LoadedProgram.of(case.program).use(sent) as shared:
        for _ in range(2):
            for each in (trainer, shared):
                each.fit(case.data(), lr=0.2, proximal_mu=2)
            case.assert_close(shared.weights, trainer.weights, 0)
    case.assert_close(sent, state, 0)


def test_a_turn_allocates_nothing_of_the_weights_size():
    data = torch.randn(4, 1000), torch.randint(0, 1000, (4,))
    program = fedet.export(torch.nn.Linear(1000, 1000), torch.nn.CrossEntropyLoss(), data)
    loaded = LoadedProgram.of(program)
    tracemalloc.start()
    try:
        with loaded.use(loaded.initial) as trainer:
            for _ in range(2):
                trainer.fit(data)
            assert not np.array_equal(trainer.weights["bias"], loaded.initial["bias"])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 500_000  # The weights have 4 MB, and a mask of them 1 MB.


def test_a_turn_inside_a_turn_is_refused(case):
    loaded = LoadedProgram.of(case.program)
    with loaded.use({}), pytest.raises(fedet.FedetError, match="already at work"), loaded.use({}):
        pass


def test_threads_that_want_different_pools_take_turns(case, own_loss_case):
    def work(number):
        which, threads = (case, own_loss_case)[number % 2], 1 + number % 2
        with LoadedProgram.of(which.program).use({}, threads=threads) as trainer:
            trainer.fit(which.data(), epochs=2, lr=0.1, shuffle=False)
            assert bindings.thread_count() == threads
            return which, trainer.state_dict()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(8)))
    bindings.set_thread_count(1)
    for which, state in results:
        which.assert_close(state, which.reference(70, lr=0.1)[0])


def test_overlapping_quiet_blocks_leave_standard_error_and_warnings_as_they_were(capfd):
    entered, left = threading.Event(), threading.Event()

    def second():
        with bindings.quiet():
            entered.set()
            left.wait(10)

    filters, thread = list(warnings.filters), threading.Thread(target=second)
    with bindings.quiet():
        thread.start()
        entered.wait(0.2)
    left.set()
    thread.join(10)
    os.write(2, b"heard")
    assert (capfd.readouterr().err, warnings.filters) == ("heard", filters)


def test_only_a_trainer_of_ones_own_remembers_the_first_tables_columns():
    x, y = np.random.default_rng(0).normal(size=(8, 3)).astype("float32"), np.arange(8) % 2
    program = fedet.export(torch.nn.Linear(3, 2), torch.nn.CrossEntropyLoss(), (x, y))
    table, trainer = pandas.DataFrame(x, columns=list("abc")), fedet.Trainer(program)
    turned = table[list("cab")]
    with pytest.raises(fedet.DataError, match="shape"):
        trainer.fit((table[list("ab")], y))
    trainer.fit((table, y))
    assert np.array_equal(trainer.predict(turned), trainer.predict(x))
    assert trainer.evaluate((turned, y)) == trainer.evaluate((x, y))
    assert trainer.forward_backward(turned, y) == trainer.forward_backward(x, y)
    with pytest.raises(fedet.DataError, match="other"):
        trainer.predict(table.rename(columns={"a": "other"}))
    with LoadedProgram.of(program).use({}) as shared:
        shared.fit((table, y))
        assert np.array_equal(shared.predict(turned), shared.predict(turned.to_numpy()))
