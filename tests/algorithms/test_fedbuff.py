import numpy as np
import pytest

import fedet
from fedet.algorithms import Ditto, FedBuff, Scaffold
from tests import fleet
from tests.fleet import IN_ORDER, assert_close, assert_same, mlp, normed

PARTS = fleet.partitions(8, 16, 24, 8)
SPEEDS = np.array([8 / 1.0, 16 / 1.7, 24 / 2.9, 8 / 7.3])  # So a turn takes 1.0, 1.7, ... seconds.


def by_the_paper(steps, buffer, server_lr):
    """All four clients always at work. Gives the model, and each step's clients and time."""
    model, version, taken, changes = fleet.state_of(mlp()), 0, [], []
    turns = [len(y) / speed for (_, y), speed in zip(PARTS, SPEEDS, strict=True)]
    working = {client: (turn, model, 0) for client, turn in enumerate(turns)}
    while version < steps:
        client = min(working, key=lambda client: working[client][0])
        now, start, asked = working[client]
        end = fleet.train(fleet.loaded(mlp, start), PARTS[client])
        discount = 1 / np.sqrt(1 + version - asked)
        changes.append((client, {name: discount * (end[name] - start[name]) for name in end}))
        if len(changes) == buffer:
            sizes = [len(PARTS[each][1]) for each, _ in changes]
            model = {
                name: array + server_lr * np.average([c[name] for _, c in changes], 0, sizes)
                for name, array in model.items()
            }
            taken.append((tuple(sorted(each for each, _ in changes)), now))
            version, changes = version + 1, []
        working[client] = (now + turns[client], model, version)
    return model, taken


def simulate(strategy=None, **options):
    strategy = strategy or FedBuff(buffer=3, concurrency=4)
    return fleet.simulate(PARTS, **{"rounds": 6, "speeds": SPEEDS, "strategy": strategy} | options)


def test_steps_staleness_and_time_are_the_papers():
    result = simulate(FedBuff(buffer=3, concurrency=4, server_lr=1.5))
    model, taken = by_the_paper(6, 3, 1.5)
    assert_close(result.state_dict, model)
    assert [record.participants for record in result.history] == [who for who, _ in taken]
    elapsed = np.cumsum([record.simulated_seconds for record in result.history])
    assert elapsed == pytest.approx([time for _, time in taken])
    assert max(r.strategy_metrics["train"]["max_staleness"] for r in result.history) >= 3


def test_exactly_the_concurrency_is_at_work():
    asked = []

    def count(request, context, call_next):
        asked.append(context.node_id)
        return call_next(request, context)

    parts = fleet.partitions(*[8] * 40)
    result = fleet.simulate(parts, rounds=3, strategy=FedBuff(2, 5), speeds=1, mods=[count])
    assert len(set(asked[:5])) == 5
    assert len(asked) == 5 + 3 * 2 - 1
    assert [record.simulated_seconds for record in result.history] == [8, 0, 8]


def test_an_update_past_the_bound_is_dropped():
    history = simulate(FedBuff(buffer=2, concurrency=4, max_staleness=2), rounds=9).history
    failures = [failure for record in history for failure in record.failures]
    assert {failure.client for failure in failures} >= {3}
    assert all("max_staleness=2" in failure.reason for failure in failures)
    assert all(3 not in record.participants and record.updated for record in history)


def test_a_slow_client_times_out_in_simulated_time():
    failures = [f for record in simulate(timeout=5).history for f in record.failures]
    assert {(f.client, f.reason) for f in failures} == {(3, "No reply came in time.")}


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "topk:0.2"}, {"algorithm": Ditto()}, {"dropout_rates": 0.3}],
    ids=["plain", "topk", "ditto", "dropouts"],
)
def test_a_resumed_run_ends_on_the_same_bits(tmp_path, options):
    options = options | {"config": {"lr": 0.1}, "client_tests": PARTS, "build": normed}
    simulate(rounds=3, run_dir=tmp_path, **options)
    resumed, whole = simulate(run_dir=tmp_path, resume=True, **options), simulate(**options)
    assert_same(resumed.state_dict, whole.state_dict)
    assert resumed.history == whole.history == fedet.load_run(tmp_path).history


def test_workers_give_the_same_bits():
    one, two = (simulate(workers=count, config={"lr": 0.1}) for count in (1, 2))
    assert_same(one.state_dict, two.state_dict)


def test_a_client_that_is_asked_twice_in_a_round_shuffles_anew(federation):
    seeds = []

    def note(request, context, call_next):
        seeds.append(request.content["config"]["seed"])
        return call_next(request, context)

    app = fleet.app(mods=[note])
    federation(app, fleet.program(), clients=1, strategy=FedBuff(buffer=3)).run_round()
    assert len(set(seeds)) == 3


def test_bad_updates_are_screened_and_a_round_with_none_ends(federation):
    fed = federation(fleet.app(), fleet.program(), strategy=FedBuff(4, 3), config=IN_ORDER)
    fed.fail(0, "nan")
    first = fed.run_round()
    assert (first.participants, first.failures[0].client) == ((1, 1, 2, 2), 0)
    fed.fail(1, "crash")
    fed.fail(2, "drop")
    assert [fed.run_round().updated for _ in range(3)][-1] is False


def test_running_statistics_are_averaged_and_not_stepped():
    options = {"build": normed, "rounds": 1, "speeds": None, "initial": normed().state_dict()}
    buffered = simulate(FedBuff(buffer=4, concurrency=4, server_lr=5), **options).state_dict
    plain = fleet.simulate(PARTS, **options).state_dict
    assert_close({name: buffered[name] for name in buffered if "running" in name}, plain)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"secagg": fedet.SecAgg()}, "work at once"), ({"algorithm": Scaffold()}, "different rounds")],
)
def test_what_needs_synchronous_rounds_is_refused(options, words):
    with pytest.raises(fedet.ConfigError, match=words):
        simulate(**options)
