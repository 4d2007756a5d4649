"""A run's folder: its checkpoint, its history and its models. docs/formats.md gives the layout."""

from fedet.server.run_dir.folder import RunDir
from fedet.server.run_dir.runs import SavedRuns, load_runs
from fedet.server.run_dir.saved import SavedRun, load_run

__all__ = ["RunDir", "SavedRun", "SavedRuns", "load_run", "load_runs"]
