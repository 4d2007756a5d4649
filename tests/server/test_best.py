import numpy as np
import pytest

import fedet
from tests import fleet
from tests.fleet import assert_same

PARTS = fleet.partitions()


def run(**options):
    """Round 3 ruins the model, and the later ones hardly move it."""
    rates = {1: 0.1, 2: 0.1, 3: 30.0}
    options = {"rounds": 5, "test": PARTS[0], "build": fleet.normed} | options
    return fleet.simulate(config=lambda n: {"lr": rates.get(n, 1e-4)}, **options)


def miss(outputs, targets):
    return float(np.mean(outputs.argmax(1) != targets))


@pytest.mark.parametrize(
    ("name", "column", "pick"),
    [
        ("loss", "loss", "idxmin"),
        ("accuracy", "accuracy", "idxmax"),
        ("max:loss", "loss", "idxmax"),
        ("min:miss", "miss", "idxmin"),
        ("client_accuracy", "client_accuracy", "idxmax"),
    ],
)
def test_the_best_round_is_kept(name, column, pick):
    result = run(keep_best=name, metrics={"miss": miss}, client_tests=PARTS)
    scores = result.to_frame()[column]
    assert result.best.round == getattr(scores, pick)()
    assert (result.best.name, result.best.score) == (column, scores[result.best.round])
    assert_same(result.best.state_dict, run(rounds=result.best.round).state_dict)


@pytest.mark.parametrize("again", ["loss", None])
@pytest.mark.parametrize("stop", [1, 2, 4])
def test_it_is_kept_across_a_resume(tmp_path, stop, again):
    run(rounds=stop, keep_best="loss", run_dir=tmp_path)
    resumed = run(keep_best=again, run_dir=tmp_path, resume=True)
    for best in (resumed.best, fedet.load_run(tmp_path).best):
        assert best.round == 2
        assert_same(best.state_dict, run(rounds=2).state_dict)


def test_a_resume_cannot_change_the_score(tmp_path):
    run(rounds=1, keep_best="loss", run_dir=tmp_path)
    with pytest.raises(fedet.ConfigError, match="run's keep_best is 'min:loss'"):
        run(keep_best="accuracy", run_dir=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"keep_best": True}, "must name a score"),
        ({"keep_best": "miss", "metrics": {"miss": miss}}, "Write 'max:miss' or 'min:miss'"),
        ({"keep_best": "auc"}, "only the scores .*'accuracy'"),
        ({"keep_best": "loss", "test": None}, "give it test data"),
    ],
)
def test_a_score_that_cannot_be_used_is_refused(options, text):
    with pytest.raises(fedet.ConfigError, match=text):
        run(**options)


def test_a_score_that_the_clients_do_not_report():
    with pytest.raises(fedet.ConfigError, match="round 1 has only the scores"):
        run(keep_best="auc", client_tests=PARTS)


def test_keep_best_cannot_be_added_once_a_better_model_is_gone(tmp_path):
    run(rounds=4, run_dir=tmp_path)
    with pytest.raises(fedet.ConfigError, match="its model was not kept"):
        run(rounds=4, keep_best="loss", run_dir=tmp_path, resume=True)
