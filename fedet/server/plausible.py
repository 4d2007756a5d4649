"""How far one round can move a value. A finite model may still overflow on every client."""

import numpy as np

from fedet.aliases import Tensors
from fedet.server.plan import Plan
from fedet.wire.algorithm import UPLOAD_PREFIX

_TRAINED = 1e9
# Running statistics have the scale of the raw data, and a variance has its square.
_MEASURED = 1e12


def implausible(plan: Plan, before: Tensors, after: Tensors) -> str | None:
    """The first change in an update that no training makes, if there is one."""
    for name, array in after.items():
        if name in plan.schema.trainable or name.startswith(UPLOAD_PREFIX):
            limit = _TRAINED
        else:
            limit = _MEASURED**2 if name in plan.program.manifest.variances else _MEASURED
        if array.size and max(array.max(), -array.min()) > limit:
            moved = array != before[name]  # A frozen mask may hold any value.
            change = np.abs(array[moved] - before[name][moved].astype(float)).max(initial=0)
            if change > limit:
                return f"changes {name} by {change:.3g}, where the limit is {limit:g}"
    return None
