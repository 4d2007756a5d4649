"""``fedet export``."""

import importlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import fedet
from fedet.errors import ConfigError


def export(
    factory: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:FACTORY",
            help="A function that returns (model, loss, (x, y)). MODULE may be a .py file.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte file to write.")],
    optimize: Annotated[bool, typer.Option(help="Run on XNNPACK.")] = True,
    accuracy_of: Annotated[
        str | None, typer.Option(help="The output to report accuracy of, by key or position.")
    ] = None,
    inference: Annotated[
        bool, typer.Option("--inference", help="Write only the eval-mode forward, for an app.")
    ] = False,
) -> None:
    """Compile a PyTorch model and its loss into a training program, or the model alone."""
    if inference and accuracy_of is not None:
        raise ConfigError("--accuracy-of is for a training program. Leave it out with --inference.")
    model, loss, example = _call(factory)
    program: fedet.Program | fedet.InferenceProgram
    if inference:
        x = example[0] if isinstance(example, tuple | list) else example
        program = fedet.export_inference(model, x, optimize=optimize)
    else:
        program = fedet.export(model, loss, example, optimize=optimize, accuracy_of=accuracy_of)
    program.save(output)
    print(f"Saved {output} ({len(program.to_bytes()):,} bytes), checked against eager PyTorch.")


def _call(factory: str) -> tuple[Any, Any, Any]:
    module, _, name = factory.rpartition(":")
    if not module or not name:
        raise ConfigError(f"{factory!r} is not of the form module:factory, such as model:build.")
    folder, path = Path.cwd(), Path(module)
    if path.suffix == ".py":
        folder, module = path.parent.resolve(), path.stem
    sys.path.insert(0, str(folder))
    try:
        result = getattr(importlib.import_module(module), name)()
    except Exception as error:
        raise ConfigError(f"Calling {factory} failed with {error!r}.") from error
    if not isinstance(result, tuple) or len(result) != 3:
        raise ConfigError(f"{factory} must return (model, loss, (x, y)), not {result!r:.80}.")
    return result
