"""``fedet export``."""

import ast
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
    quantize: Annotated[str | None, typer.Option(help="int8 for smaller frozen weights.")] = None,
    recompute: Annotated[bool, typer.Option(help="Use less memory and more time.")] = False,
    length: Annotated[
        list[int] | None, typer.Option(help="A size of the sequence axis. Repeat it for several.")
    ] = None,
    pad: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=VALUE", help="What an input is padded with. Repeat it too."),
    ] = None,
    weight_by: Annotated[str, typer.Option(help="Weight batches by rows or by tokens.")] = "rows",
    per_example: Annotated[bool, typer.Option(help="Allow record-level DP.")] = False,
    pack: Annotated[
        bool | None, typer.Option(help="Spend memory on frozen weights to multiply faster.")
    ] = None,
    inference: Annotated[
        bool, typer.Option("--inference", help="Write only the eval-mode forward, for an app.")
    ] = False,
) -> None:
    """Compile a PyTorch model and its loss into a training program, or the model alone."""
    options: dict[str, Any] = {
        "accuracy_of": accuracy_of,
        "quantize": quantize,
        "recompute": recompute,
        "lengths": length,
        "pad": dict(map(_pad_value, pad)) if pad else None,
        "weight_by": weight_by,
        "per_example": per_example,
        "pack": pack,
    }
    given = [name for name, value in options.items() if value not in (None, False, "rows")]
    if inference and given:
        flag = given[0].replace("_", "-").removesuffix("s")
        raise ConfigError(f"--{flag} is for a training program. Leave it out with --inference.")
    for_training = fedet.export  # Without PyTorch, this says so before the user's code can fail.
    model, loss, example = _call(factory)
    program: fedet.Program | fedet.InferenceProgram
    if inference:
        x = example[0] if isinstance(example, tuple | list) else example
        program = fedet.export_inference(model, x, optimize=optimize)
    else:
        program = for_training(model, loss, example, optimize=optimize, **options)
    program.save(output)
    print(f"Saved {output} ({output.stat().st_size:,} bytes), checked against eager PyTorch.")


def _pad_value(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        raise ConfigError(f"--pad is {text!r:.80}, but must be like x=0 or y=None.") from None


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
