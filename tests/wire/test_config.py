import re
from pathlib import Path

import numpy as np
import pytest

import fedet
from fedet import ConfigError
from fedet.program import Manifest
from fedet.runtime.options import FitOptions
from fedet.wire.config import RoundConfig, merged, sendable, unread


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


@pytest.mark.filterwarnings("error")
def test_unknown_keys_are_kept_as_typed_and_parsing_never_warns():
    theirs = {"Momentun": "0.9", "dataset": "x"}
    known = {"clipping_norm": 1.0, "current_round": 2, "fedet-program": "ab", "proximal_mu": 0}
    known["num-server-rounds"] = 3
    assert RoundConfig.parse(theirs | known) == RoundConfig()
    assert RoundConfig.parse(theirs | known).others == theirs


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"momentun": 0.9}, "'momentun'.*Did you mean 'momentum'"),
        ({"local_step": 9}, "'local_step'.*Did you mean 'local-steps'"),
        ({"local-steps": 9, "epochs": 2}, "both 'local-steps' and 'local-epochs'"),
        ({"eps": 0.1}, "'eps' belongs to Adam"),
    ],
)
def test_typos_and_overridden_keys_are_refused(config, text):
    with pytest.raises(ConfigError, match=text):
        RoundConfig.parse(config).require_effect()


@pytest.mark.parametrize(
    ("key", "ending"),
    [
        ("optim", "Did you mean 'optimizer'?"),
        ("max_grad_norm", "Did you mean 'clip-norm'?"),
        ("betas", "Did you mean 'beta1' and 'beta2'?"),
        ("mu", "Did you mean 'proximal-mu'?"),
        ("temperature", "Leave it out."),
        ("server-learning-rate", "Leave it out."),
    ],
)
def test_other_keys_are_named(key, ending):
    settings = RoundConfig.parse({key: 1, "num-server-rounds": 3, "clipping_norm": 1.0})
    assert list(settings.others) == [key]
    assert str(unread(settings.others)).endswith(ending)


def test_the_defaults_are_those_of_fit():
    assert FitOptions(**RoundConfig().fit_options) == FitOptions()


def test_each_new_key_reaches_fit():
    config = {"local-steps": 50, "accumulate": "4", "lr_schedule": "Cosine", "warmup-steps": 10}
    config |= {"optimizer": "Adam", "beta1": 0.8, "beta2": 0.9, "eps": "1e-6"}
    settings = RoundConfig.parse(config | {"local-epochs": 3})
    assert FitOptions(**settings.fit_options) == FitOptions(
        steps=50,
        accumulate=4,
        lr_schedule="cosine",
        warmup_steps=10,
        optimizer="adam",
        betas=(0.8, 0.9),
        eps=1e-6,
    )


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("local-steps", 0, "local-steps"),
        ("accumulate", 0, "accumulate"),
        ("warmup-steps", -1, "warmup_steps"),
        ("lr-schedule", "step", "'constant', 'linear', 'cosine'"),
        ("beta2", 1, "betas"),
        ("eps", -1, "eps"),
        ("optimizer", "lion", "'sgd', 'adam' or 'adamw'"),
        ("batch-size", 9, "batch-size"),
    ],
)
def test_a_value_out_of_range_is_refused_before_any_client_sees_it(key, value, text):
    with pytest.raises(ConfigError, match=text):
        RoundConfig.parse({key: value}).check(Manifest("forward", 8, (), (), ()))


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


def test_each_key_is_read():
    source = "".join(path.read_text() for path in Path(fedet.__file__).parent.rglob("*.py"))
    for name in vars(RoundConfig()).keys() - RoundConfig().fit_options.keys():
        assert re.search(rf"\b(settings|self)\.{name}\b", source), name
