import hashlib
import pickle
import struct
import tracemalloc

import pytest
import torch

import fedet
from fedet.program import manifest
from fedet.program.file import seal


@pytest.fixture(scope="module")
def program():
    example = torch.randn(4, 3), torch.randint(0, 2, (4,))
    return fedet.export(torch.nn.Linear(3, 2), torch.nn.CrossEntropyLoss(), example)


def test_a_saved_program_loads_whole(program, tmp_path):
    program.save(tmp_path / "model.pte")
    loaded = fedet.load(tmp_path / "model.pte")
    assert loaded.manifest == program.manifest
    assert loaded.digest == hashlib.sha256((tmp_path / "model.pte").read_bytes()).hexdigest()
    assert pickle.loads(pickle.dumps(loaded)).digest == loaded.digest
    assert [(s.name, s.shape, s.dtype, s.limit) for s in loaded.manifest.inputs] == [
        ("x", (4, 3), "float32", None),
        ("y", (4,), "int64", 2),
    ]


def test_any_changed_byte_and_any_cut_is_refused(program):
    whole = program.to_bytes()
    for at in [*range(0, len(whole), 41), *range(len(whole) - 48, len(whole))]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            with pytest.raises(fedet.ProgramError):
                fedet.load(damaged)


def test_a_newer_format_is_refused(program):
    body = program.to_bytes()[:-44]
    newer = body.replace(*(b'{"format":%d,' % (manifest.FORMAT + step) for step in (0, 1)))
    with pytest.raises(fedet.ProgramError, match="Upgrade fedet"):
        fedet.load(seal(newer))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(fedet.ProgramError, match=r"absent\.pte"):
        fedet.load(tmp_path / "absent.pte")


def pte_head(size):
    return struct.pack("<I4s4sIQQQ", 64, b"ET12", b"eh00", 32, 100, 128, size - 128)


def ptd_head(size):
    return struct.pack("<I4s4sIQQQQ", 64, b"FT01", b"FH01", 40, 48, 50, 128, size - 128)


@pytest.mark.parametrize(
    ("suffix", "head", "size", "message"),
    [
        (".pte", b"", 2**33, r"not an ExecuTorch \.pte"),
        (".pte", ptd_head(2**33), 2**33, r"not an ExecuTorch \.pte"),
        (".pte", b"\0\0\0\0ET12", 2**33, "at most 2,147,483,648"),
        (".pte", pte_head(4096), 2**33, "at most 4,096"),
        (".pte", pte_head(2**34), 2**33, "truncated"),
        (".pte", pte_head(2**35), 2**35, "up to 16 GiB"),
        (".ptd", b"", 2**33, r"not an ExecuTorch \.ptd"),
        (".ptd", ptd_head(4096), 2**33, "at most 4,096"),
        (".ptd", ptd_head(4096), 4095, "truncated"),
    ],
    ids=range(9),
)
def test_a_wrong_or_oversized_file_is_refused_unread(
    program, tmp_path, suffix, head, size, message
):
    path = tmp_path / f"model{suffix}"
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)
    tracemalloc.start()
    try:
        with pytest.raises(fedet.ProgramError, match=message):
            fedet.load(path) if suffix == ".pte" else fedet.load(program.to_bytes(), data=path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
