"""A program that the first release wrote, of `fleet.normed`."""

import hashlib
from pathlib import Path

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
