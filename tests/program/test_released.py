"""Programs that released versions wrote. The first is of `fleet.normed`."""

import hashlib
from pathlib import Path

import numpy as np
import pandas

import fedet
from tests import fleet

FILE = Path(__file__).parent / "released" / "normed.pte"


def test_format_1_loads_whole_and_trains_as_pytorch_does():
    program, data = fedet.load(FILE), fleet.examples(19)
    assert program.to_bytes() == FILE.read_bytes()
    assert program.digest == hashlib.sha256(FILE.read_bytes()).hexdigest()
    trainer = fedet.Trainer(program)
    trainer.fit(data, epochs=2, **fleet.IN_ORDER)
    fleet.assert_close(trainer.state_dict(), fleet.train(fleet.normed(), data, epochs=2))
    assert trainer.evaluate(data).num_examples == 19


def test_format_2_keeps_the_names_of_its_columns():
    """The program is a `Linear(3, 2)` with no bias, whose weights count up in tenths."""
    program = fedet.load(FILE.with_name("table.pte"))
    assert program.manifest.names == fedet.data.Names(("a", "b", "c"))
    frame = pandas.DataFrame({"c": [1.0], "a": [10.0], "b": [100.0]})
    np.testing.assert_allclose(fedet.Trainer(program).predict(frame), [[10.2, 43.5]], 1e-6)
