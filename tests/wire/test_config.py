import numpy as np
import pytest

from fedet import ConfigError, FedetWarning
from fedet.wire.config import RoundConfig, merged, sendable


def test_config_is_read_as_people_type_it():
    typed = {"learning_rate": "0.01", "epochs": 2.0, "nesterov": "true", "Drop_Last": 1}
    typed |= {"weight-decay": "1e-4", "batch_size": "16", "shuffle": "No", "seed": 2**60 + 1}
    assert RoundConfig.parse(typed) == RoundConfig(
        lr=0.01,
        local_epochs=2,
        nesterov=True,
        drop_last=True,
        weight_decay=1e-4,
        batch_size=16,
        shuffle=False,
        seed=2**60 + 1,
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", "fast"),
        ("lr", float("nan")),
        ("lr", True),
        ("epochs", 2.5),
        ("shuffle", "maybe"),
        ("shuffle", 2),
        ("optimizer", 1),
        ("deadline-seconds", 0.0),
    ],
)
def test_a_bad_value_is_named(key, value):
    with pytest.raises(ConfigError, match=f"{key}.*{value}"):
        RoundConfig.parse({key: value})


def test_two_spellings_must_agree():
    assert RoundConfig.parse({"lr": 0.1, "learning-rate": "0.1"}).lr == 0.1
    with pytest.raises(ConfigError, match="one setting"):
        RoundConfig.parse({"lr": 0.1, "learning-rate": 0.2})


def test_a_near_miss_is_suggested():
    with pytest.warns(FedetWarning, match="'momentun'.*Did you mean 'momentum'"):
        assert RoundConfig.parse({"momentun": 0.9}).momentum == 0


def test_usual_short_forms_are_read_or_suggested():
    with pytest.warns(FedetWarning, match="'mu'.*Did you mean 'proximal-mu'"):
        assert RoundConfig.parse({"num_epochs": 3, "mu": 0.1}) == RoundConfig(local_epochs=3)


@pytest.mark.filterwarnings("error")
def test_other_keys_are_left_alone():
    others = {"clipping_norm": 1.0, "current_round": 2, "num-server-rounds": 3, "dataset": "x"}
    assert RoundConfig.parse(others) == RoundConfig()


def test_own_keys_win_under_any_spelling():
    defaults = {"lr": 0.1, "epochs": 2, "proximal_mu": 5}
    assert merged(defaults, {**defaults, "proximal-mu": 1}) == {
        "lr": 0.1,
        "epochs": 2,
        "proximal-mu": 1,
    }


def test_only_scalars_are_sent():
    assert type(sendable({"lr": np.float32(0.5)})["lr"]) is float
    with pytest.raises(ConfigError, match="cannot send"):
        sendable({"lr": [0.1]})
