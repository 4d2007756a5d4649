"""How far one round can move a value. A finite model may still overflow on every client."""

import numpy as np

from fedet.aliases import Tensors
from fedet.server.plan import Plan
from fedet.wire.algorithm import UPLOAD_PREFIX

_TRAINED = 1e9
# Running statistics have the scale of the raw data, and a variance has its square.
_MEASURED = 1e12


class Plausible:
    """The limits for the tensors of a plan's program."""

    def __init__(self, plan: Plan) -> None:
        self._limits = dict.fromkeys(plan.program.manifest.variances, _MEASURED**2)
        self._limits |= dict.fromkeys(plan.schema.trainable, _TRAINED)

    def excess(self, before: Tensors, after: Tensors) -> str | None:
        """The first change in an update that no training makes, if there is one."""
        for name, array in after.items():
            is_upload = name.startswith(UPLOAD_PREFIX)
            limit = _TRAINED if is_upload else self._limits.get(name, _MEASURED)
            if array.size and max(array.max(), -array.min()) > limit:
                moved = array != before[name]  # A frozen mask may hold any value.
                change = np.abs(array[moved] - before[name][moved].astype(float)).max(initial=0)
                if change > limit:
                    return f"changes {name} by {change:.3g}, where the limit is {limit:g}"
        return None


def is_ordinary(before: Tensors, after: Tensors) -> bool:
    """Whether `after` has the form of `before`, and values that are finite and far within limits.

    Nearly every update is so, and this one pass over it then stands for all the checks.
    """
    return list(after) == list(before) and all(
        array.dtype == np.float32
        and array.ndim
        and array.shape == before[name].shape
        and np.vdot(array, array) < _TRAINED
        for name, array in after.items()
    )
