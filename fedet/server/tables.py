"""The names by which all the clients of a run read their tables."""

from collections import Counter
from collections.abc import Iterable, Sequence

from fedet.data.names import Names
from fedet.errors import DataError
from fedet.server.history import RoundRecord

_WAY_OUT = "Export the program on a table with the right names, or give the server one as test=."


class TableNames:
    """The program's names and the server's. What those leave open, the clients' tables decide.

    Attributes:
        agreed: The names so far. None of them ever changes.
    """

    def __init__(self, known: Names) -> None:
        self.agreed, self._is_voted = known, False
        self._fitting: set[int] = set()
        self._odd: set[int] = set()

    def vote(self, proposals: Sequence[Names]) -> None:
        self.agreed, self._is_voted = most_agreed(self.agreed, proposals), True

    def check(self, record: RoundRecord) -> None:
        """End a run in which the sites that came first have shut out a majority."""
        if not self._is_voted:
            return
        self._fitting.update(record.participants)
        self._odd.update(failure.client for failure in record.failures if failure.code == "columns")
        if len(odd := self._odd - self._fitting) > len(self._fitting):
            raise DataError(
                f"The run took the columns {list(self.agreed.columns)!s:.300} from the first "
                f"clients, but {len(odd)} others have tables that do not fit them. {_WAY_OUT}"
            )


def most_agreed(known: Names, proposals: Sequence[Names], *, strict: bool = True) -> Names:
    """`known`, filled in with the names that most tables fit. Of orders, the commonest wins.

    Args:
        strict: Refuse a tie between tables that do not fit each other. Otherwise the first wins.
    """
    votes = Counter(proposals)
    support = {names: sum(votes[each] for each in _fitting(votes, names)) for names in votes}
    ranked = sorted(votes, key=lambda names: (support[names], votes[names]), reverse=True)
    for rival in ranked[1:] if strict else ():
        if support[rival] == support[ranked[0]] and not _fitting([rival], ranked[0]):
            raise DataError(
                f"As many clients have the names {ranked[0].to_json():.300} as have "
                f"{rival.to_json():.300}, so it is not clear which are right. {_WAY_OUT}"
            )
    for names in ranked:
        known = known | (names.arranged(known) if _fitting([names], known) else known)
    return known


def _fitting(tables: Iterable[Names], names: Names) -> list[Names]:
    fitting = []
    for table in tables:
        try:
            table.arranged(names)
        except DataError:
            continue
        fitting.append(table)
    return fitting
