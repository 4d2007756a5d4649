"""`load_runs`: many saved runs, and one table that compares them."""

import glob
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedet.errors import ConfigError
from fedet.server.run_dir.history import FILE_NAME
from fedet.server.run_dir.saved import SavedRun, load_history
from fedet.wire.config import canonical

if TYPE_CHECKING:
    import pandas


class SavedRuns(dict[str, SavedRun]):
    """Histories by the paths of their folders. `load_run(path)` reads a run's models too."""

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each run and round, with the settings that differ between runs as columns.

        The columns are `run`, those settings, `round`, and those of a single run's frame. A key of
        the config has its own name, and a class's setting one such as `algorithm.lam`.
        """
        frames = {name: run.to_frame().reset_index() for name, run in self.items()}
        import pandas  # Only now, since the line above explains its absence.

        rows = [
            {"run": name, **_settings(run, record.round)}
            for name, run in self.items()
            for record in run.history
        ]
        scores = pandas.concat(frames.values(), ignore_index=True)
        settings = pandas.DataFrame(rows, columns=None if rows else ["run"])
        # A schedule that all the runs share is no difference between them.
        differs = settings.groupby(scores["round"]).nunique(dropna=False).max() > 1
        differs["run"] = True
        renamed = {name: f"{name}_setting" for name in scores.columns}
        return settings.loc[:, differs].rename(columns=renamed).join(scores)


def load_runs(pattern: str | os.PathLike[str]) -> SavedRuns:
    """Read the history of each `run_dir` that matches a pattern, such as `"runs/**"`."""
    if not isinstance(pattern, str | os.PathLike):
        raise ConfigError(f"load_runs takes a pattern such as 'runs/*', not {pattern!r:.80}.")
    paths = map(Path, glob.glob(str(Path(pattern).expanduser()), recursive=True))  # noqa: PTH207
    folders = sorted({path for path in paths if (path / FILE_NAME).is_file()})
    if not folders:
        raise ConfigError(f"No folder that matches {os.fspath(pattern)!r:.200} holds a run.")
    return SavedRuns({str(folder): load_history(folder) for folder in folders})


def _settings(run: SavedRun, number: int) -> dict[str, Any]:
    config = {canonical(key): value for key, value in run.configs.get(number, {}).items()}
    return _flat({key: value for key, value in run.settings.items() if key != "config"} | config)


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = prefix[:-1] if prefix and key == "class" else prefix + key
        if key == "strategy" and isinstance(value, list) and len(value) == 1:
            (value,) = value
        if isinstance(value, dict):
            flat |= _flat(value, f"{name}.")
        else:
            flat[name] = json.dumps(value) if isinstance(value, list) else value
    return flat
