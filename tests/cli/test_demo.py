import re
from pathlib import Path

import pytest
import safetensors.numpy

import fedet
from fedet.cli.demo import Dataset, demo
from fedet.data import digits


def run(capfd, **options):
    demo(**options)
    out, err = capfd.readouterr()
    assert err == ""
    accuracy = float(re.search(r"held-out examples: (\S+)%", out)[1])
    return accuracy, int(re.search(r"(\S+) bytes", out)[1].replace(",", "")), out


def test_the_digits_demo_saves_a_model_that_scores_as_it_says(capfd, tmp_path):
    accuracy, _, out = run(capfd, output=tmp_path)
    assert accuracy >= 94
    weights, program = re.search(r"weights to (.+), and its program to (.+)", out).groups()
    trainer = fedet.Trainer(fedet.load(program))
    trainer.load_state_dict(safetensors.numpy.load_file(weights))
    score = trainer.evaluate(digits()[1])
    assert 100 * score.metrics["accuracy"] == pytest.approx(accuracy, abs=0.005)


@pytest.mark.long
@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)
def test_fashion_mnist_plain_and_compressed(capfd, tmp_path):
    options = {"dataset": Dataset.FASHION_MNIST, "output": tmp_path}
    accuracy, uploaded, _ = run(capfd, **options)
    assert accuracy >= 84
    for compression, ratio, points in (("int8", 3.8, 0.5), ("topk", 20, 2)):
        small_accuracy, small_upload, _ = run(capfd, compression=compression, **options)
        assert uploaded / small_upload >= ratio
        assert small_accuracy >= accuracy - points
