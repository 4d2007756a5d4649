"""The error that lists why a model cannot be exported."""

from collections.abc import Iterable, Sequence

from fedet.errors import ExportError


class Problems(ExportError):
    def __init__(self, problems: Iterable[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__("The model cannot be exported:\n- " + "\n- ".join(self.problems))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.problems,)


def abridged(problems: Sequence[str], limit: int = 3) -> list[str]:
    """The first few problems of one kind, which a large model has in every layer."""
    more = len(problems) - limit
    return [*problems[:limit], f"And {more} more like these."] if more > 0 else [*problems]
