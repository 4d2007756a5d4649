import subprocess
import sys

import numpy as np
import pytest

import fedet
from fedet.data.source import Subset

DATA = np.arange(10.0).reshape(5, 2), np.array([0, 3, 1, 3, 3])


def test_a_mask_selects_the_rows_where_it_is_true():
    subset = Subset(DATA, DATA[1] == 3)
    x, y = subset.take(np.arange(len(subset)))
    assert (x[:, 0].tolist(), y.tolist()) == ([2, 6, 8], [3, 3, 3])


@pytest.mark.parametrize("indices", [[0.5], [5], [[0]], [True, False]])
def test_what_is_no_list_of_rows_is_refused(indices):
    with pytest.raises(fedet.DataError, match="subset of 5 examples"):
        Subset(DATA, indices)


def test_the_package_loads_on_first_use():
    script = """
import sys, fedet
assert "fedet.data" not in sys.modules
assert fedet.data.iid and fedet.program.Manifest and not hasattr(fedet, "absent")
assert not {"torch", "flwr", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
