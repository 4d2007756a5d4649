"""Where the time of a training step goes, from ExecuTorch's own event trace."""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedet.checks import whole
from fedet.program import Manifest, Program
from fedet.program.flatbuffer import Table
from fedet.program.manifest import LABELS
from fedet.runtime import bindings
from fedet.runtime.session import Session, draw
from fedet.runtime.trainer import Trainer

OUTSIDE = ("around the program", "optimiser, batching and checks")
_TRACED_STEPS = 3


@dataclass(frozen=True)
class Profile:
    seconds: float
    """The median time of a step, as `Trainer.fit` runs it with momentum."""
    threads: int
    shares: dict[tuple[str, str], float]
    """The fraction of the step that each (layer, operator) takes."""


def profile(
    program: Program, *, steps: int, rows: int | None, threads: int | None, method: str | None
) -> Profile:
    """Time ``steps`` steps on made-up data. The program's own weights stay as they are."""
    trainer = Trainer(program, threads=threads, method=method)
    manifest, rng = trainer.manifest, np.random.default_rng(0)
    rows = whole("batch size", rows or manifest.batch_size, manifest.min_rows, manifest.batch_size)
    batch = _made_up(manifest, rows, rng)
    noise = draw(manifest.noise, manifest.position(batch, rows), rng)
    marks: list[float] = []

    def mark() -> bool:
        marks.append(time.perf_counter())
        return False

    data, epochs = _as_data(manifest, batch), whole("steps", steps, 1) + 2
    trainer.fit(data, epochs=epochs, lr=0.0, momentum=0.9, should_stop=mark)
    seconds = float(np.median(np.diff(marks)))
    del trainer
    inside = min(_program_seconds(Session(program, manifest), batch, noise, steps) / seconds, 1.0)

    labels = _labels(program)
    times: dict[tuple[str, str], float] = defaultdict(float)
    for instruction, operator, duration in _events(program, manifest, batch, noise):
        times[labels.get(instruction, ("(unnamed)", operator))] += duration
    shares = {label: inside * duration / sum(times.values()) for label, duration in times.items()}
    shares = shares or {("the program", "all operators"): inside}
    return Profile(seconds, bindings.thread_count(), shares | {OUTSIDE: 1 - inside})


def _as_data(manifest: Manifest, batch: list[np.ndarray]) -> tuple[Any, ...]:
    """A flat batch as `Trainer.fit` takes it. A dotted key stands for any nesting."""
    if manifest.is_stock:
        return tuple(batch)
    sides: dict[str, Any] = {"x": None, "y": None}
    for spec, array in zip(manifest.inputs, batch, strict=True):
        side, _, key = spec.name.partition(".")
        sides[side] = (sides[side] or {}) | {key: array} if key else array
    return sides["x"], sides["y"]


def _made_up(manifest: Manifest, rows: int, rng: np.random.Generator) -> list[np.ndarray]:
    return [
        np.asarray(
            rng.random(spec.shape_for(rows))
            if spec.dtype.startswith("float")
            else rng.integers(0, spec.limit or 2, spec.shape_for(rows)),
            spec.dtype,
        )
        for spec in manifest.inputs
    ]


def _program_seconds(
    session: Session, batch: list[np.ndarray], noise: list[np.ndarray], steps: int
) -> float:
    samples = []
    for _ in range(steps):
        start = time.perf_counter()
        session.forward_backward(batch, noise)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def _labels(program: Program) -> dict[int, tuple[str, str]]:
    method = program.signatures.get(LABELS)
    triples = json.loads(str(method.outputs[0])) if method else []
    return {i: (layer, operator) for layer, operator, found in triples for i in found}


def _events(
    program: Program, manifest: Manifest, batch: list[np.ndarray], noise: list[np.ndarray]
) -> Iterator[tuple[int, str, int]]:
    """Each instruction of the last few steps: its index, its operator and its duration."""
    session = Session(program, manifest, trace=True)
    for _ in range(_TRACED_STEPS + 1):
        session.forward_backward(batch, noise)
    with tempfile.TemporaryDirectory() as folder, bindings.quiet():
        path = Path(folder, "trace")
        if not session.module.model.has_etdump():
            return
        session.module.model.write_etdump_result_to_file(str(path))
        if not path.exists():
            return
        dump = Table.root(path.read_bytes(), 4)  # After the size prefix.
    for run in list(dump.tables(1))[-_TRACED_STEPS:]:
        operator = "XNNPACK"
        for event in filter(None, (entry.table(0) for entry in run.tables(3))):
            name = event.string(0)
            if name.startswith("native_call_"):
                operator = name.removeprefix("native_call_").partition(".")[0]
            elif name in ("OPERATOR_CALL", "DELEGATE_CALL"):
                duration = event.scalar(7, "Q") - event.scalar(6, "Q")
                yield event.scalar(2, "i"), operator if name[0] == "O" else "XNNPACK", duration
