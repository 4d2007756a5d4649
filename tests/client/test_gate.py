"""What leaves a real device, as the bytes that reach the server."""

import struct

import numpy as np
import pandas
import pytest
from flwr.app import ConfigRecord, Context, RecordDict

import fedet
import fedet.data
from fedet.wire.codes import CODES
from tests import fleet
from tests.real import serve

PARTS = fleet.partitions()
X, Y = PARTS[0]
LOCAL = fedet.LocalDP(clipping_norm=1, epsilon=5)


def ask(app, folder):
    content = {"arrays": fedet.initial_arrays(fleet.program()), "config": ConfigRecord()}
    context = Context(1, 7, {"partition-id": 0, "fedet-device": str(folder)}, RecordDict(), {})
    return fleet.ask(lambda request, _: app(request, context), RecordDict(content))


def raising_mod(request, context, call_next):
    raise KeyError("patient 4711")


@pytest.mark.parametrize(
    ("app", "code"),
    [
        (lambda: fleet.app([(X, Y * 0 + 4711)]), "data"),
        (lambda: fedet.client_app(lambda _: int("patient 4711")), "failed"),
        (lambda: fleet.app(mods=[raising_mod]), "failed"),
    ],
    ids=["label", "client_fn", "mod"],
)
def test_an_error_leaves_in_fixed_words_and_is_logged_whole(tmp_path, app, code):
    error = ask(app(), tmp_path).error
    assert (error.code, error.reason) == (CODES[code].number, CODES[code].words)
    assert "4711" in (tmp_path / "rounds.jsonl").read_text()


def test_a_simulation_shows_the_whole_error():
    with pytest.warns(fedet.FedetWarning), pytest.raises(fedet.FedetError, match="4711"):
        fleet.simulate([(X, Y * 0 + 4711)])


@pytest.mark.parametrize(
    "data", [(X, Y + 4711), (X * np.nan, Y), None], ids=["label", "nan", "none"]
)
def test_under_local_dp_a_round_that_fails_looks_like_any_other_and_is_counted(tmp_path, data):
    good = ask(fleet.app(local_dp=LOCAL), tmp_path / "good").content
    bad = ask(fleet.app([data], local_dp=LOCAL), tmp_path / "bad").content
    assert dict(good["metrics"]) == {"num-examples": 1}
    assert bad["fedet"]["epsilon"] > 4.9
    assert {k: v for k, v in bad.items() if k != "arrays"} == {
        k: v for k, v in good.items() if k != "arrays"
    }
    assert list(bad["arrays"]) == list(good["arrays"])


def test_under_secagg_losses_and_scores_leave_only_inside_the_sum(tmp_path):
    def run(name, **options):
        folders = [tmp_path / f"{name}{index}" for index in range(3)]
        result, replies = serve(
            fleet.app(), folders, evaluate_clients=True, run_dir=tmp_path / name, **options
        )
        return result.history[0], b"".join(replies)

    (plain, clear), (masked, hidden) = run("plain"), run("masked", secagg=fedet.SecAgg())
    assert masked.train_loss == pytest.approx(plain.train_loss, rel=1e-6)
    assert masked.loss == pytest.approx(plain.loss, rel=1e-3)
    assert (len(plain.client_scores), masked.client_scores) == (3, {})
    for data in PARTS:
        client = fedet.ExecuTorchClient(fleet.program(), data)
        loss = client.fit(client.get_parameters(), fleet.IN_ORDER)[2]["train_loss"]
        assert struct.pack("<d", loss) in clear
        assert struct.pack("<d", loss) not in hidden


def test_a_private_history_holds_neither_the_sample_nor_figures_without_noise(tmp_path):
    def run(**options):
        strategy = fedet.central_dp(
            clients=3, sample_rate=0.99, noise_multiplier=1, clipping_norm=1
        )
        fleet.simulate(strategy=strategy, **options)
        return fedet.load_run(options["run_dir"])

    private, exact = run(run_dir=tmp_path / "a"), run(run_dir=tmp_path / "b", exact_history=True)
    for record in private.history:
        assert not (record.participants or record.num_examples or record.bytes_up)
        assert record.train_loss is None
    assert not private.labels
    assert exact.labels and exact.history[0].participants and exact.history[0].train_loss


def test_under_dp_the_classes_of_a_table_do_not_leave(tmp_path):
    def client_fn(_):
        frame = pandas.DataFrame(X, columns=list("abcd")).assign(
            dx=np.array(["HIV", "flu", "no"])[Y]
        )
        data = fedet.data.table(frame, y="dx", classes=sorted(set(frame.dx)))
        return fedet.ExecuTorchClient(fleet.program(), data)

    app = fedet.client_app(client_fn, local_dp=LOCAL)
    with pytest.raises(fedet.FedetError, match="does not name its classes"):
        serve(app, [tmp_path])
