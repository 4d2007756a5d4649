"""Runs the examples in the package's docstrings."""

import doctest
import importlib
from pathlib import Path

import numpy as np
import pytest

import fedet
from tests import fleet

ROOT = Path(fedet.__file__).parents[1]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "fedet").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = fleet.examples(24)
    names = {"fedet": fedet, "np": np, "program": fleet.program(), "x": x, "y": y}
    failed, tried = doctest.testmod(importlib.import_module(name), extraglobs=names)
    assert tried
    assert not failed
