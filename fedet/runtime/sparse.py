"""Plain SGD on large tables, at a cost in proportion to the rows that the batches use."""

from types import TracebackType

import numpy as np

from fedet.optim.optimizers import SGD
from fedet.runtime.options import FitOptions
from fedet.runtime.session import LookUps, Session
from fedet.runtime.state import require_finite


class SparseTables:
    """Steps the tables of one `fit`, and puts their rows back if its ``with`` block fails.

    Attributes:
        names: The tables. There are none if the options move rows that no batch uses, or need to
            see a whole gradient.
    """

    def __init__(self, session: Session, options: FitOptions) -> None:
        self._session = session
        self.names = frozenset(session.tables if session.tables and _is_plain(options) else ())
        self._is_saved = {name: np.zeros(len(session.state[name]), bool) for name in self.names}
        self._saved: list[tuple[str, np.ndarray, np.ndarray]] = []

    def descend(self, look_ups: LookUps, lr: float) -> None:
        for name, index, gradients in look_ups:
            table, is_saved = self._session.state[name], self._is_saved[name]
            if len(new := index[~is_saved.take(index)]):
                self._saved.append((name, new, table.take(new, 0)))
                is_saved[new] = True
            gradients *= lr
            # A row may come twice. `at` allows for that, and is quick only along one axis.
            cells = index[:, None] * table.shape[1] + np.arange(table.shape[1])
            np.subtract.at(table.reshape(-1), cells.reshape(-1), gradients.reshape(-1))

    def require_finite(self) -> None:
        state = self._session.state
        moved = {name: state[name][is_saved] for name, is_saved in self._is_saved.items()}
        require_finite(moved, "After training,")

    def __enter__(self) -> "SparseTables":
        return self

    def __exit__(self, kind: type | None, error: object, traceback: TracebackType | None) -> None:
        for name, index, rows in self._saved if kind else ():
            self._session.state[name][index] = rows


def _is_plain(options: FitOptions) -> bool:
    transforms, optimizer = options.chain({})
    is_plain = isinstance(optimizer, SGD) and not (optimizer.momentum or optimizer.weight_decay)
    return is_plain and not (transforms.links or options.record_dp) and options.accumulate == 1
