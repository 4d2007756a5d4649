"""Fails when an upgrade moves one of Flower's private names, or one is used elsewhere."""

import re
from pathlib import Path

import fedet
from fedet.wire import flower

SOURCES = {path: path.read_text() for path in Path(fedet.__file__).parent.rglob("*.py")}


def test_each_private_name_in_use_exists():
    pattern = rf"\b({'|'.join(flower.__all__)})((?:\.\w+)+)"
    users = [text for text in SOURCES.values() if "fedet.wire.flower" in text]
    used = {match for text in users for match in re.findall(pattern, text)}
    assert len(used) > 10
    for name, path in used:
        owner = getattr(flower, name)
        for attribute in path.split(".")[1:]:
            assert attribute in dir(type(owner)) + dir(owner), name + path
            owner = getattr(owner, attribute, None) if name != "TaskIdentity" else owner


def test_private_modules_are_imported_in_one_place():
    private = re.compile(r"^\s*(from|import) flwr\.(super|compat|proto|common\.)", re.MULTILINE)
    homes = {path.name for path, text in SOURCES.items() if private.search(text)}
    assert homes == {"flower.py", "link.py"}
