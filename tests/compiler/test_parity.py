"""The parity checker passes a program with each of its options, and fails a wrong trainer."""

import pytest

import fedet
from fedet.compiler import check_parity, parity
from tests.compiler.language import Model, next_token, tokens

RAGGED = [[1, 2, 3], [4, 5, 6, 7, 8], [9, 1]]


def check(example=None, **options):
    model = Model(blocks=1, dropout=0.2, vocabulary=40)
    return check_parity(model, next_token, example or tokens(2, 6, vocabulary=40), **options)


def test_pytorch_trains_on_the_same_rounded_weights():
    manifest = check(quantize="int8", recompute=True).manifest
    assert manifest.rounding and manifest.loss_only


def test_a_ragged_example_is_checked_with_its_pad_values():
    x, y = check((RAGGED, RAGGED), lengths=[3, 8], pad={"x": 7}).manifest.inputs
    assert (x.lengths, x.pad, y.pad) == ((3, 8), 7, -100)


def test_a_fault_at_one_length_is_found_and_named(monkeypatch):
    class WithoutMomentumWhenShort(fedet.Trainer):
        def fit(self, data, momentum, **options):
            return super().fit(data, momentum=momentum * (data[0].shape[1] > 3), **options)

    monkeypatch.setattr(parity, "Trainer", WithoutMomentumWhenShort)
    with pytest.raises(AssertionError, match=r"at length 3:\n- blocks.0.qkv.down.weight differs"):
        check(lengths=[3, 6])
