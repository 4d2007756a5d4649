"""Fails when an upgrade moves one of Flower's private names, or one is used elsewhere."""

import operator
import re
from pathlib import Path

import fedet
from fedet.wire import flower

SOURCES = {path: path.read_text() for path in Path(fedet.__file__).parent.rglob("*.py")}


def test_each_private_name_in_use_exists():
    pattern = rf"\b({'|'.join(flower.__all__)})((?:\.\w+)+)"
    used = {match for text in SOURCES.values() for match in re.findall(pattern, text)}
    assert len(used) > 20
    for name, path in used:
        owner = getattr(flower, name)
        for attribute in path.split(".")[1:]:
            assert attribute in dir(type(owner)) + dir(owner), name + path
            owner = getattr(owner, attribute, None) if name != "TaskIdentity" else owner


def test_each_private_name_that_the_node_uses_exists():
    node = "".join(text for path, text in SOURCES.items() if path.parent.name == "node")
    used = set(re.findall(r"\bflower\.([\w.]*\w)", node))
    assert {name.partition(".")[0] for name in used} >= set(flower._NODE_MODULES)
    for name in used - {f"TaskIdentity.{kind}_id" for kind in ("run", "node", "task")}:
        operator.attrgetter(name)(flower)
    for code in re.findall(r"\bcodes\.(\w+)", node):
        assert hasattr(flower.api_errors.ApiErrorCode, code)
    methods = set(re.findall(r'(?:call|try_once)\("(\w+)"', node))
    assert len(methods) > 10 and methods <= set(dir(flower.fleet_client.FleetHttpClient))


def test_private_modules_are_imported_in_one_place():
    private = re.compile(r"^\s*(from|import) flwr\.(super|compat|proto|common\.)", re.MULTILINE)
    assert [path.name for path, text in SOURCES.items() if private.search(text)] == ["flower.py"]
