"""A progress bar, and a line for each round."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from fedet.server import RoundRecord


@contextlib.contextmanager
def show_progress(
    rounds: int, *, done: int, visible: bool
) -> Iterator[Callable[[RoundRecord], None]]:
    """Yields the function to call with each round. The bar shows only where it can move."""
    if not visible:
        yield lambda _: None
        return
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = ("Rounds", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    has_widgets = console.is_jupyter and importlib.util.find_spec("ipywidgets") is not None
    live = console.is_terminal or has_widgets
    bar = Progress(*columns, console=console, transient=True, disable=not live)
    task = bar.add_task("", total=rounds, completed=done)

    def report(record: RoundRecord) -> None:
        console.print(str(record))
        bar.update(task, completed=record.round)

    with bar if live else contextlib.nullcontext():
        yield report
