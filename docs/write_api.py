"""Writes api.md from the docstrings and the commands. `make docs` runs it."""

import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import fedet.cli

PAGE = Path(__file__).with_name("api.md")
_PACKAGES = ["algorithms", "data", "metrics", "optim", "program", "testing"]
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Raises|Yields|Example):\n((?:(?:    .*)?\n)+)", re.M
)


def page() -> str:
    parts, seen = ["# API", "`make docs` writes this page from the docstrings."], set[int]()
    for name in ("fedet", *(f"fedet.{package}" for package in _PACKAGES)):
        module = importlib.import_module(name)
        parts += [f"## The package {name}", _markdown(module)]
        for member in sorted(module.__all__, key=str.lower):
            thing = getattr(module, member)
            if (inspect.isclass(thing) or inspect.isroutine(thing)) and id(thing) not in seen:
                seen.add(id(thing))
                parts += [f"### {name}.{member}", *_describe(member, thing)]
    parts += ["## Commands", *_commands("fedet", typer.main.get_command(fedet.cli.app))]
    return "\n\n".join(filter(None, parts)) + "\n"


def _describe(name: str, thing: Any) -> Iterator[str]:
    if not (inspect.isclass(thing) and issubclass(thing, BaseException | dict)):
        call = textwrap.fill(name + _signature(thing), 100, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    yield _markdown(thing)
    members = {k: v for base in getattr(thing, "__mro__", ())[::-1] for k, v in _own(base).items()}
    for key, member in members.items():
        is_method = inspect.isroutine(member) and callable(getattr(thing, key))
        if (is_method or isinstance(member, property)) and member.__doc__:
            call = _signature(getattr(thing, key)) if is_method else ""
            yield f"**`{name}.{key}{call}`**\n{_markdown(member)}"


def _own(cls: type) -> dict[str, Any]:
    is_ours = cls.__module__.startswith("fedet")
    return {key: value for key, value in vars(cls).items() if is_ours and key[0] != "_"}


def _signature(thing: Any) -> str:
    parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    return re.sub(r"<[^<>]*>", "...", text)


def _markdown(thing: Any) -> str:
    text = inspect.cleandoc(thing.__doc__ or "") + "\n"
    if dataclasses.is_dataclass(thing) and text.startswith(f"{thing.__name__}("):  # type: ignore[union-attr]
        return ""
    return _SECTION.sub(lambda match: _section(*match.groups()), text).strip()


def _section(title: str, body: str) -> str:
    body = textwrap.dedent(body).strip()
    if title == "Example":
        return f"```pycon\n{body}\n```\n\n"
    if title not in ("Args", "Attributes"):
        return f"{title}: {' '.join(body.split())}\n\n"
    return re.sub(r"^(\S[^:]*):", r"- `\1`:", body, flags=re.M).replace("\n    ", "\n  ") + "\n\n"


def _commands(name: str, command: Any) -> Iterator[str]:
    if subcommands := getattr(command, "commands", None):
        for key, each in subcommands.items():
            if not each.hidden:
                yield from _commands(f"{name} {key}", each)
        return
    yield f"### {name}"
    yield inspect.cleandoc(command.help or "")
    shown = {p.opts[0]: p.help or "" for p in command.params if not p.hidden}
    yield "\n".join(f"- `{flag}`: {text}".rstrip(": ") for flag, text in shown.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
