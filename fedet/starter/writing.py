"""A new app's names, and its files on disk."""

import contextlib
import os
import re
from pathlib import Path

from fedet.errors import ConfigError

_TEMPLATE = Path(__file__).with_name("template")
_LONGEST = 32  # Flower's limit for an app's name.


def write_app(folder: Path) -> list[Path]:
    """Write an app that is named after `folder`, and list its files. Nothing is overwritten."""
    made: list[Path] = []
    try:
        files = _files(_project_name(Path(os.path.abspath(folder)).name))  # noqa: PTH100
        _require_free(folder, files)
        for name, text in files.items():
            path = folder / name
            for parent in reversed(path.parents):
                if not parent.exists():
                    parent.mkdir()
                    made.append(parent)
            with path.open("x", encoding="utf-8") as file:
                made.append(path)
                file.write(text)
    except OSError as error:
        for path in reversed(made):
            with contextlib.suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
        raise ConfigError(f"Cannot write the app to {str(folder)!r}: {error.strerror}.") from error
    return list(files)


def _project_name(name: str) -> str:
    """It always ends in `-app`, so that no app is a keyword or hides a package such as `torch`."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9 ._-]*", name):
        raise ConfigError(
            f"{name!r:.80} cannot name an app. Start with a letter, and use only the letters a to "
            "z, digits, spaces, dots, dashes and underscores, as in my-app."
        )
    project = "-".join(re.findall(r"[a-z0-9]+", name.lower())).removesuffix("-app") + "-app"
    if len(project) > _LONGEST:
        raise ConfigError(
            f"The app would be called {project!r:.80}, but Flower allows {_LONGEST} characters. "
            "Choose a shorter name."
        )
    return project


def _files(project: str) -> dict[Path, str]:
    package = project.replace("-", "_")
    renamed = {"package": package, "gitignore": ".gitignore"}
    files = {}
    for source in sorted(_TEMPLATE.rglob("*.in")):
        parts = source.relative_to(_TEMPLATE).with_suffix("").parts
        text = source.read_text(encoding="utf-8")
        path = Path(*(renamed.get(part, part) for part in parts))
        files[path] = text.replace("{{project}}", project).replace("{{package}}", package)
    return files


def _require_free(folder: Path, files: dict[Path, str]) -> None:
    """A folder that has only the likes of `.git` and `.venv` counts as empty."""
    inside = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    if found := [name for name in inside if not name.startswith(".") or Path(name) in files]:
        raise ConfigError(
            f"{str(folder)!r} already has {found[0]!r} in it, so nothing was written. Name a new "
            "or an empty folder."
        )
