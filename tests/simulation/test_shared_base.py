"""Workers share one mapping of a program's base."""

import os
import sys
from pathlib import Path

import pytest

import fedet
from fedet.runtime import cache
from tests.device.based import TEXTS, expected, program
from tests.fleet import IN_ORDER, assert_close

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("source", ["export", "file"])
@pytest.mark.parametrize("clients", ["partitions", "client_fn"])
def test_workers_map_the_same_file(tmp_path, source, clients):
    digest, texts, given = program().digest, TEXTS, program()
    if source == "file":
        program().save(given := tmp_path / "model.pte")

    def note_the_mapping(message, context, call_next):
        reply = call_next(message, context)
        loaded = cache.find(digest)
        address = loaded.base.tensors(loaded.manifest.base)[0].ctypes.data
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, _, _, _, inode, *_ = line.split()
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end:
                (tmp_path / f"{os.getpid()}.inode").write_text(inode)
        return reply

    def client_fn(context):
        return fedet.ExecuTorchClient(train=texts[context.node_id])

    options = {"partitions": TEXTS}
    if clients == "client_fn":
        options = {"partitions": 2, "client_fn": client_fn}
    result = fedet.simulate(
        given, **options, rounds=2, config=IN_ORDER, workers=2, mods=[note_the_mapping]
    )
    assert_close(result.state_dict, expected(program(), rounds=2))
    (inode,) = {int(path.read_text()) for path in tmp_path.glob("*.inode")}
    assert inode == given.stat().st_ino if source == "file" else inode != 0
